//! A golden as files on disk.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use dsconform_checkpoint::writer::{WriteOptions, write};
use dsconform_checkpoint::{SeededWeights, WeightFormat, parse_config};
use dsconform_golden::{Golden, TraceFile};
use dsconform_reports::ValidateReport;
use dsconform_tensor::{Tensor, TensorFile};
use dsconform_validate::{Event, Job, Prompt, ValidateOptions, record, validate};

/// A golden's checkpoint and trace in a temporary folder.
pub struct Bench {
    pub folder: tempfile::TempDir,
    pub config: String,
    pub weights: SeededWeights,
    pub trace: TensorFile,
}

impl Bench {
    pub fn new(name: &str) -> Self {
        let trace =
            Golden::all().unwrap().into_iter().find(|golden| golden.trace.name == name).unwrap().trace;
        let config = trace.text("config").unwrap().to_owned();
        let weights =
            SeededWeights::new(&parse_config(&config).unwrap(), &trace.json("weights").unwrap()).unwrap();
        let path = format!("{}/../golden/data/{name}.safetensors", env!("CARGO_MANIFEST_DIR"));
        let bench = Self {
            folder: tempfile::tempdir().unwrap(),
            config,
            weights,
            trace: TensorFile::read(path.as_ref()).unwrap(),
        };
        bench.store(WeightFormat::BF16);
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn checkpoint(&self) -> String {
        self.path("model").to_str().unwrap().to_owned()
    }

    pub fn store(&self, format: WeightFormat) {
        let _ = std::fs::remove_dir_all(self.path("model"));
        std::fs::create_dir(self.path("model")).unwrap();
        write(
            &self.path("model"),
            &self.config,
            &self.weights,
            &WriteOptions { format, shard_bytes: 30_000, ..Default::default() },
        )
        .unwrap();
    }

    pub fn scale(&mut self, weight: &str, factor: f64) {
        let tensor = self.weights.0.get_mut(weight).unwrap();
        *tensor = (&*tensor * factor).unwrap();
        self.store(WeightFormat::BF16);
    }

    /// Keeps the tokens, and the stages with these endings.
    pub fn keep(mut self, endings: &[&str]) -> Self {
        let endings = [endings, &["input_ids", "positions", "step"]].concat();
        self.trace.tensors.retain(|name, _| {
            endings.iter().any(|ending| name.ends_with(ending)) && !name.ends_with("router.logits")
        });
        self
    }

    pub fn edit(&mut self, stage: &str, change: impl Fn(usize, f64) -> f64) {
        let tensor = self.trace.tensors.get_mut(stage).unwrap();
        let values = tensor.to_f64();
        *tensor = Tensor::from_fn(tensor.dtype(), tensor.shape(), |index| change(index, values[index]));
    }

    pub fn saved(&self) -> PathBuf {
        self.trace.write(&self.path("trace")).unwrap();
        self.path("trace")
    }

    pub fn opened(&self) -> TraceFile {
        TraceFile::open(&self.saved()).unwrap()
    }

    pub fn job<'a>(&self, observer: &'a dyn Fn(Event) -> ControlFlow<()>) -> Job<'a> {
        Job { observer, state_folder: self.path("state"), save_every: Duration::ZERO }
    }

    pub fn try_validate(&self, options: &ValidateOptions) -> anyhow::Result<ValidateReport> {
        validate(&self.checkpoint(), &self.saved(), options, &self.job(&|_| ControlFlow::Continue(())))
    }

    pub fn validate(&self) -> ValidateReport {
        self.try_validate(&ValidateOptions::default()).unwrap()
    }

    pub fn error(&self) -> String {
        format!("{:#}", self.try_validate(&ValidateOptions::default()).unwrap_err())
    }

    pub fn record(
        &self,
        name: &str,
        tokens: usize,
        observer: &dyn Fn(Event) -> ControlFlow<()>,
    ) -> anyhow::Result<TensorFile> {
        let ids = parse_config(&self.config)?.vocabulary.min(48);
        let prompt = Prompt::Ids((0..tokens).map(|token| token * 7 % ids).collect());
        record(&self.checkpoint(), &prompt, 0, &self.path(name), &self.job(observer))?;
        Ok(TensorFile::read(&self.path(name))?)
    }

    pub fn with_recorded_trace(mut self, tokens: usize) -> Self {
        self.trace = self.record("recorded", tokens, &|_| ControlFlow::Continue(())).unwrap();
        self
    }
}
