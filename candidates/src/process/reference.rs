//! The Python process that runs the `reference` and `inputs` of a user's own operation.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsconform_tensor::Scratch;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Program;
use super::child::{Child, NoReply};

/// It answers one request at a time. After a crash or a hang, the next request gets a new process.
pub struct Reference {
    program: Program,
    child: Option<Child>,
    /// Declared last so that it is dropped last, since the process may still be using it.
    scratch: Scratch,
}

impl Reference {
    pub(crate) fn new(program: &Program) -> Result<Self> {
        let scratch = Scratch::new().context("cannot make a temporary folder")?;
        Ok(Self { program: program.clone(), child: None, scratch })
    }

    /// The folder for the files that requests and replies name.
    pub fn folder(&self) -> &Path {
        self.scratch.path()
    }

    /// Sends `request`. A reply with an `error` becomes that error.
    pub fn ask<Reply: DeserializeOwned>(&mut self, request: &Value) -> Result<Reply> {
        let program = &self.program;
        let start = || {
            let mut command = program.command();
            command.env("OMP_WAIT_POLICY", "PASSIVE");
            Child::spawn(command).with_context(|| format!("cannot start {program}"))
        };
        let mut child = self.child.take().map_or_else(start, Ok)?;
        let reply: Value = match child.ask(request, &mut program.timeout.clone()) {
            Ok(reply) => reply,
            Err(NoReply::Hung) => bail!(child.quoting(&format!(
                "`reference` or `inputs` gave no answer in {} s; `timeout` in the manifest can raise this limit",
                program.timeout.as_secs()
            ))),
            Err(NoReply::Broken(cause)) => {
                let said = child.quoting(&cause);
                ensure!(
                    !(said.contains("No module named") && said.contains("dsconform")),
                    "{program} lacks the package dsconform, which runs the reference: install it, or name another Python in DSCONFORM_PYTHON"
                );
                bail!("the reference: {said}")
            }
        };
        self.child = Some(child);
        match reply["error"].as_str() {
            Some(error) => Err(anyhow!("{error}")),
            None => Ok(serde_json::from_value(reply)?),
        }
    }
}
