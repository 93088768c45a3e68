//! `cargo xtask dist`: a Debian package and a tarball, in `target/dist`.

mod trial;

use std::{
    env::consts::ARCH,
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    build::{self, Profile, repository},
    root::succeed,
    tools,
    unpack::{output, tool},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// From the repository, to under the prefix.
const COPIED: [(&str, &str); 8] = [
    ("daemon/packaging/sluis.service", "lib/systemd/system/sluis.service"),
    ("daemon/packaging/dashboard.json", "share/sluis/grafana-dashboard.json"),
    ("policies", "share/doc/sluis/policies"),
    ("docs", "share/doc/sluis/docs"),
    ("README.md", "share/doc/sluis/README.md"),
    ("CHANGELOG.md", "share/doc/sluis/CHANGELOG.md"),
    ("LICENSE-MIT", "share/doc/sluis/LICENSE-MIT"),
    ("LICENSE-GPL", "share/doc/sluis/LICENSE-GPL"),
];

/// What sluis prints for these arguments.
const PRINTED: [(&str, &str); 4] = [
    ("schema", "share/sluis/policy.schema.json"),
    ("completions bash", "share/bash-completion/completions/sluis"),
    ("completions zsh", "share/zsh/vendor-completions/_sluis"),
    ("completions fish", "share/fish/vendor_completions.d/sluis.fish"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Then install by each route and police a veth pair; the package under a real systemd, in QEMU
    #[arg(long)]
    trial: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (sluis, folder) = (build::sluis(Profile::Release)?, repository().join("target/dist"));
    tools::install_missing(&[tools::DPKG])?;
    fs::create_dir_all(&folder)?;
    let (tarball, package) = (make_tarball(&sluis, &folder)?, make_package(&sluis, &folder)?);
    println!("Wrote {}\nand {}", package.display(), tarball.display());
    if arguments.trial { trial::run(&tarball, &package) } else { Ok(()) }
}

/// To be unpacked in `/usr/local`.
fn make_tarball(sluis: &Path, folder: &Path) -> Result<PathBuf> {
    let (scratch, name) = (tempfile::tempdir()?, format!("sluis-{VERSION}-{ARCH}-linux"));
    let (prefix, tarball) = (scratch.path().join(&name), folder.join(format!("{name}.tar.gz")));
    install(sluis, &prefix)?;
    let unit = prefix.join(COPIED[0].1);
    fs::write(&unit, fs::read_to_string(&unit)?.replace("/usr/", "/usr/local/"))?;
    succeed(
        tool("tar")
            .args(["--owner=0", "--group=0", "--sort=name", "-czf"])
            .arg(&tarball)
            .arg(name)
            .current_dir(&scratch),
    )?;
    Ok(tarball)
}

fn make_package(sluis: &Path, folder: &Path) -> Result<PathBuf> {
    let scratch = tempfile::tempdir()?;
    let (root, control) = (scratch.path().join("root"), scratch.path().join("root/DEBIAN"));
    install(sluis, &root.join("usr"))?;
    fs::create_dir_all(root.join("etc/sluis"))?;
    copy(&repository().join("daemon/packaging/debian"), &control)?;
    for script in ["postinst", "prerm", "postrm"] {
        fs::set_permissions(control.join(script), fs::Permissions::from_mode(0o755))?;
    }
    let (architecture, glibc) =
        (output(tool("dpkg").arg("--print-architecture"))?, output(tool("getconf").arg("GNU_LIBC_VERSION"))?);
    let fields = [
        ("@VERSION@", VERSION),
        ("@ARCHITECTURE@", architecture.trim()),
        ("@GLIBC@", glibc.trim().trim_start_matches("glibc ")),
    ];
    let text = fields
        .iter()
        .fold(fs::read_to_string(control.join("control"))?, |text, (mark, value)| text.replace(mark, value));
    fs::write(control.join("control"), text)?;
    let package = folder.join(format!("sluis_{VERSION}_{}.deb", architecture.trim()));
    succeed(tool("chmod").args(["-R", "u+w,go=rX"]).arg(&root))?;
    output(tool("dpkg-deb").args(["--root-owner-group", "-Zxz", "--build"]).arg(root).arg(&package))?;
    Ok(package)
}

fn install(sluis: &Path, prefix: &Path) -> Result<()> {
    copy(sluis, &prefix.join("bin/sluis"))?;
    COPIED.iter().try_for_each(|(from, to)| copy(&repository().join(from), &prefix.join(to)))?;
    for (arguments, to) in PRINTED {
        succeed(Command::new(sluis).args(arguments.split(' ')).stdout(File::create(with_parent(&prefix.join(to))?)?))?;
    }
    let pages = prefix.join("share/man/man1");
    fs::create_dir_all(&pages)?;
    succeed(Command::new(sluis).arg("man").arg(&pages))?;
    succeed(tool("gzip").args(["--recursive", "--no-name", "--best"]).arg(pages))?;
    succeed(tool("chmod").args(["-R", "u+w,go=rX"]).arg(prefix))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    succeed(tool("cp").arg("--recursive").arg(from).arg(with_parent(to)?))
}

fn with_parent(path: &Path) -> Result<&Path> {
    fs::create_dir_all(path.parent().context("the path has no parent")?)?;
    Ok(path)
}
