//! The completions and the man pages, against the product that they describe.

use crate::sluis_with;

#[test]
fn every_command_has_a_man_page_and_is_completed() {
    let folder = tempfile::tempdir().unwrap();
    sluis_with(&[], &format!("man {}", folder.path().display())).success();
    let (help, script) = (sluis_with(&[], "help").success(), sluis_with(&[], "completions bash").success());
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands.filter(|command| *command != "help").collect();
    assert!(commands.len() > 15);
    for command in commands {
        assert!(
            folder.path().join(format!("sluis-{command}.1")).exists() && script.contains(&format!("sluis,{command})")),
            "{command}"
        );
    }
}
