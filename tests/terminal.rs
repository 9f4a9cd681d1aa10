//! What the command offers a shell: colour, completions and examples.

fn output(arguments: &[&str], variables: &[(&str, &str)]) -> String {
    let mut command = assert_cmd::cargo::cargo_bin_cmd!();
    command
        .args(arguments)
        .env_remove("NO_COLOR")
        .env_remove("CLICOLOR_FORCE")
        .envs(variables.iter().copied());
    String::from_utf8(command.assert().success().get_output().stdout.clone()).unwrap()
}

#[test]
fn colour_stays_out_of_pipes_and_json_and_yields_to_no_color() {
    let check = ["check", "hc/head/narrow", "--backend", "cpu"];
    let forced = ("CLICOLOR_FORCE", "1");
    for arguments in [&check[..], &["--help"]] {
        let has_colour = |variables: &[_]| output(arguments, variables).contains('\x1b');
        assert_eq!([&[][..], &[forced], &[forced, ("NO_COLOR", "1")]].map(has_colour), [false, true, false]);
    }
    assert!(!output(&[&check[..], &["--json"]].concat(), &[forced]).contains('\x1b'));
}

#[test]
fn each_shell_completes_the_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(output(&["completions", shell], &[]).contains("expect-fail"), "{shell}");
    }
}
