//! The real daemon and real traffic, on veth pairs in network namespaces. Needs root.

mod tcp;
