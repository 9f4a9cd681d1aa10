//! criterion's own flags. They are checked here, since criterion answers a bad value with a panic.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

/// A flag without `help` is left out of `--help`.
fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help).hide(help.is_empty()).help_heading("Criterion").value_name("N")
}

fn switch(name: &'static str, help: &'static str) -> Arg {
    flag(name, help).value_name(None).action(ArgAction::SetTrue)
}

/// The name of a baseline becomes that of a folder.
fn baseline(name: &'static str, help: &'static str) -> Arg {
    flag(name, help).value_name("NAME").value_parser(|text: &str| {
        if text.is_empty() || text.contains("..") { Err("it takes a name without `..`") } else { Ok(()) }
    })
}

fn number(name: &'static str, least: f64, most: f64, help: &'static str) -> Arg {
    flag(name, help).value_parser(move |text: &str| {
        let number = text.parse::<f64>().ok().filter(|number| (least..=most).contains(number));
        number.ok_or(format!("it takes a number from {least} to {most}"))
    })
}

fn flags() -> [Arg; 21] {
    [
        baseline("save-baseline", "Keep criterion's samples under this name").short('s'),
        baseline("baseline", "Print the change from that baseline, which must exist").short('b'),
        baseline("baseline-lenient", "Print the change from that baseline, where it exists"),
        switch("discard-baseline", ""),
        baseline("load-baseline", ""),
        number("measurement-time", 1e-6, 1e6, "Seconds of samples for each benchmark"),
        number("warm-up-time", 1e-6, 1e6, "Seconds of warm-up for each benchmark"),
        flag("sample-size", "Samples of each benchmark").value_parser(value_parser!(u32).range(10..)),
        number("profile-time", 1.0, 1e6, "Only run each benchmark for so many seconds, for a profiler"),
        switch("test", "Only try each benchmark"),
        switch("quick", ""),
        flag("nresamples", "").value_parser(value_parser!(u32).range(1001..)),
        number("noise-threshold", 1e-9, 1e6, ""),
        number("confidence-level", 1e-9, 1.0 - 1e-9, ""),
        number("significance-level", 1e-9, 1.0 - 1e-9, ""),
        flag("color", "").short('c').value_parser(["auto", "always", "never"]),
        flag("output-format", "").value_parser(["criterion", "bencher"]),
        switch("verbose", "").short('v'),
        switch("quiet", ""),
        switch("noplot", "").short('n'),
        switch("nocapture", ""),
    ]
}

/// The flags that were given, as criterion takes them.
pub struct CriterionFlags {
    pub arguments: Vec<String>,
}

impl CriterionFlags {
    /// Whether criterion takes samples under them.
    pub fn measures(&self) -> bool {
        let names = self.arguments.iter().filter_map(|argument| argument.split('=').next());
        names.into_iter().all(|name| !["--test", "--profile-time", "--load-baseline"].contains(&name))
    }
}

impl clap::Args for CriterionFlags {
    fn augment_args(command: Command) -> Command {
        command.args(flags())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for CriterionFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let argument = |flag: Arg| {
            let name = flag.get_id().as_str();
            let value = matches.get_raw(name)?.next()?.display();
            let text = if flag.get_action().takes_values() {
                format!("--{name}={value}")
            } else {
                format!("--{name}")
            };
            (matches.value_source(name) == Some(ValueSource::CommandLine)).then_some(text)
        };
        Ok(Self { arguments: flags().into_iter().filter_map(argument).collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
