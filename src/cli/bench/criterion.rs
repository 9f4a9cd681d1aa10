//! criterion's own flags. They are checked here, since criterion answers a bad value with a panic.

use clap::builder::ValueParser;
use clap::{Arg, ArgAction, ArgMatches, Command};

#[derive(Clone, Copy)]
enum Value {
    None,
    /// Of a baseline, which becomes a folder.
    Name,
    OneOf(&'static [&'static str]),
    /// A whole number from this one on.
    Count(u32),
    /// Within these bounds.
    Number(f64, f64),
}

const SECONDS: Value = Value::Number(1e-6, 1e6);
const PROBABILITY: Value = Value::Number(1e-9, 1.0 - 1e-9);

/// Those without help are left out of `--help`.
const FLAGS: [(&str, Option<char>, Value, &str); 21] = [
    ("save-baseline", Some('s'), Value::Name, "Keep criterion's samples under this name"),
    ("baseline", Some('b'), Value::Name, "Print the change from that baseline, which must exist"),
    ("baseline-lenient", None, Value::Name, "The same, where it exists"),
    ("discard-baseline", None, Value::None, ""),
    ("load-baseline", None, Value::Name, ""),
    ("measurement-time", None, SECONDS, "Seconds of samples for each benchmark"),
    ("warm-up-time", None, SECONDS, "Seconds of warm-up for each benchmark"),
    ("sample-size", None, Value::Count(10), "Samples of each benchmark"),
    (
        "profile-time",
        None,
        Value::Number(1.0, 1e6),
        "Only run each benchmark for so many seconds, for a profiler",
    ),
    ("test", None, Value::None, "Only try each benchmark"),
    ("quick", None, Value::None, ""),
    ("nresamples", None, Value::Count(1001), ""),
    ("noise-threshold", None, Value::Number(1e-9, 1e6), ""),
    ("confidence-level", None, PROBABILITY, ""),
    ("significance-level", None, PROBABILITY, ""),
    ("color", Some('c'), Value::OneOf(&["auto", "always", "never"]), ""),
    ("output-format", None, Value::OneOf(&["criterion", "bencher"]), ""),
    ("verbose", Some('v'), Value::None, ""),
    ("quiet", None, Value::None, ""),
    ("noplot", Some('n'), Value::None, ""),
    ("nocapture", None, Value::None, ""),
];

impl Value {
    fn check(self, text: &str) -> Result<String, String> {
        let (is_valid, wanted) = match self {
            Self::None => (true, String::new()),
            Self::Name => (!text.is_empty() && !text.contains(".."), "a name without `..`".to_owned()),
            Self::OneOf(choices) => (choices.contains(&text), format!("one of {}", choices.join(", "))),
            Self::Count(least) => (
                text.parse::<u32>().is_ok_and(|count| count >= least),
                format!("a whole number from {least} on"),
            ),
            Self::Number(least, most) => (
                text.parse::<f64>().is_ok_and(|own| (least..=most).contains(&own)),
                format!("a number from {least} to {most}"),
            ),
        };
        if is_valid { Ok(text.to_owned()) } else { Err(format!("it takes {wanted}")) }
    }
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
        command.args(FLAGS.map(|(name, short, value, help)| {
            let flag = Arg::new(name)
                .long(name)
                .short(short)
                .help(help)
                .hide(help.is_empty())
                .help_heading("Criterion");
            match value {
                Value::None => flag.action(ArgAction::SetTrue),
                _ => flag
                    .value_name(if matches!(value, Value::Name) { "NAME" } else { "N" })
                    .value_parser(ValueParser::new(move |text: &str| value.check(text))),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for CriterionFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let arguments = FLAGS.iter().filter_map(|&(name, _, value, _)| match value {
            Value::None => matches.get_flag(name).then(|| format!("--{name}")),
            _ => matches.get_one::<String>(name).map(|text| format!("--{name}={text}")),
        });
        Ok(Self { arguments: arguments.collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
