//! The subscribers' CSV file.

use serde_json::json;
use sluis_lab::process::Outcome;

use crate::sluis_with;

const POLICY: &str = r#"
[plan.home]
down = { cir = "100mbit" }
up = { cir = "20mbit" }
[plan.open]
[[group]]
name = "north"
cir = "1gbit"
[subscribers]
file = "s.csv"
interface = "eth1"
"#;

fn with_file(csv: &[u8], arguments: &str) -> Outcome {
    sluis_with(&[("p.toml", POLICY.as_bytes()), ("s.csv", csv)], arguments)
}

#[test]
fn it_is_read_as_spreadsheets_save_it() {
    let clean = "id,plan,addresses,group\nann,open,10.0.0.1,\nZo\u{eb},home,10.0.1.0/24 2001:db8::/56,north\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{}", clean.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms = [
        clean.into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        clean.replace('\n', "\r").into(),
        utf16,
        "sep=;\nCustomers, as of May;;;\n;;;\n ID ;Plan;ADDRESSES;Group\n\nann;open;10.0.0.1;\n;;;\nZo\u{eb};home;10.0.1.0/24, 2001:db8::/56;north".into(),
        "Name,Group,Addresses,Id,Plan,Note\n\"Roe, Z\",north,\"10.0.1.0/24\n2001:db8::/56\",Zo\u{eb},home,\"say \"\"hi\"\"\"\n".into(),
    ];
    for csv in forms {
        let answer = with_file(&csv, "explain p.toml --direction up --src 2001:db8::1 --json").json();
        let expected = json!({ "id": "Zo\u{eb}", "plan": "home", "group": "north", "addresses": ["10.0.1.0/24", "2001:db8::/56"] });
        assert_eq!((&answer["subscriber"], &answer["rule"]["cir_bps"]), (&expected, &json!(20_000_000)));
    }
}

#[test]
fn a_number_with_a_point_and_a_name_in_another_case_mean_the_same() {
    let answer = with_file(
        b"id,plan,addresses,group\n1001.0,Home,10.0.0.1,NORTH",
        "explain p.toml --direction up --src 10.0.0.1 --json",
    )
    .json();
    assert_eq!(
        answer["subscriber"],
        json!({ "id": "1001", "plan": "home", "group": "north", "addresses": ["10.0.0.1/32"] })
    );
}

#[test]
fn each_mistake_is_an_error_with_its_line() {
    for (row, words) in [
        ("ann,home,10.0.0.2,", r#"the id "ann" also stands on line 3"#),
        ("bob,home,10.0.7.3/24,", "write 10.0.7.3 or 10.0.7.0/24"),
        ("bob,home,10.0.0.9 10.0.0.1/32,", "the address 10.0.0.1/32 also stands on line 3"),
        ("bob,hoem,10.0.0.2,", r#"did you mean "home"?"#),
        ("bob,home,10.0.0.2,south", r#"there is no group "south""#),
        ("bob,open,10.0.0.2,north", "lacks a bit rate"),
        ("bob,home,10.0.0", "has 3 fields, but the header has 4"),
        ("bob,home,10.0.0.2,north,10.0.0.3", "has 5 fields"),
        ("bob,home,10.0.0.256,", "is not an address"),
        ("bob,home,,", "has no address"),
        (",home,10.0.0.2,", "cannot be an id"),
        ("bob,home,10.0.0.2,\"north\ncid,home,10.0.0.3,", "never closed"),
    ] {
        let csv = format!("Export\r\nid,plan,addresses,group\r\nann,home,10.0.0.1,\r\n\r\n{row}\r\n");
        assert!(with_file(csv.as_bytes(), "check p.toml").failure(2, words).contains("s.csv:5:"), "{row}");
    }
    for csv in ["", "ann,home,10.0.0.1", "id,plan,id,addresses"] {
        with_file(csv.as_bytes(), "check p.toml").failure(2, "names the columns");
    }
}

#[test]
fn more_than_the_limit_are_refused() {
    let rows = (0..=1u32 << 20).map(|number| format!("{number},home,{}\n", std::net::Ipv4Addr::from(number)));
    let csv: String = ["id,plan,addresses\n".to_owned()].into_iter().chain(rows).collect();
    with_file(csv.as_bytes(), "check p.toml").failure(2, "at most 1048576 subscribers");
}
