"""The Python API for training."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.config.data import to_path_list
from jaxllm.console import log_info
from jaxllm.data.layouts.sequences import Batch
from jaxllm.data.prepare.in_memory import (
    Data,
    get_class_names,
    get_read_fields,
    report_in_memory_errors,
    to_paths,
)
from jaxllm.data.prepare.token_limit import get_warning_threshold_bytes
from jaxllm.data.store.cache import get_cache_root
from jaxllm.errors import TrainingError, UserError
from jaxllm.hub.export import choose_export_dtype, export
from jaxllm.hub.load import get_context_length, open_model
from jaxllm.infer.predict import iter_input_records
from jaxllm.model.families import get_family
from jaxllm.model.spec import Params
from jaxllm.parallel import cluster, hosts, runtime
from jaxllm.parallel.accelerators import Topology
from jaxllm.runs import migration
from jaxllm.runs.checkpoint import Checkpoint, skip_verification
from jaxllm.runs.metrics import MetricsRecord
from jaxllm.runs.report import write_report
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.tasks import get_objective, get_objective_class
from jaxllm.tasks.rl.functions import add_functions_to_config
from jaxllm.text.chat.chat_tokenizer import set_template_defaults
from jaxllm.train import checkpoint_state, display
from jaxllm.train.callbacks import Callback, EarlyStopping, check_callback
from jaxllm.train.components import ComputeMetrics
from jaxllm.train.engine import Engine
from jaxllm.train.loop import run_steps
from jaxllm.train.planning.execution_planner import ExecutionPlanner, Workload
from jaxllm.train.run_evaluation import validate_run
from jaxllm.train.setup.resolved_run import ResolvedRun
from jaxllm.train.setup.run_setup import build_extra_eval_batches, resolve_run
from jaxllm.train.step.loss import LossFunction
from jaxllm.train.step.optimizer import CustomOptimizer
from jaxllm.train.step.train_step import TrainState

_NO_VALIDATION = "There is no validation text. Set data.eval, or a data.eval_fraction above 0."


class Trainer:
    """Trains the run that `config` describes, from its latest checkpoint if it has one.

    On several hosts, every host makes the same calls.

    Args:
        config: The settings.
        train_data: Paths, dictionaries or a `datasets.Dataset`, in place of `data.train`.
        eval_data: The same, in place of `data.eval`.
        compute_metrics: Maps the validation predictions and labels to further metrics.
        callbacks: Are called with an `Event` at each logged step.
        loss: Replaces the objective's loss.
        optimizer: Replaces the optimizer of `config`.
        rewards: Reward functions, for GRPO and PPO.
        tools: Functions that the model may call, for GRPO.
    """

    def __init__(
        self,
        config: Config,
        train_data: Data | None = None,
        eval_data: Data | None = None,
        *,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: Sequence[Callback] = (),
        loss: LossFunction | None = None,
        optimizer: CustomOptimizer | None = None,
        rewards: Sequence[Callable[..., Any]] = (),
        tools: Sequence[Callable[..., Any]] = (),
    ) -> None:
        settings_key = get_objective_class(config.objective).settings_key
        config, self._functions = add_functions_to_config(config, settings_key, rewards, tools)
        for callback in callbacks:
            check_callback(callback)
        is_labelled = (
            not config.inherits_objective and get_objective(config).dataset_format.is_labelled
        )
        # In-memory data stays available for as long as its paths are referenced.
        self._data_paths = _convert_data_to_paths(config, train_data, eval_data)
        changes = dict(self._data_paths)
        if is_labelled and not config.model.labels:
            class_names = get_class_names(train_data, config.data.label_field)
            if class_names:
                changes["model.labels"] = class_names
        self.config = config.replace(changes) if changes else config
        self._compute_metrics = compute_metrics
        self._callbacks = list(callbacks)
        self._custom_optimizer = optimizer
        self._custom_loss = loss
        self._cached_params: Params | None = None

    @property
    def run(self) -> RunDirectory:
        if not self.config.out:
            raise UserError(
                "A run needs a directory for its results. Set out, as in out=runs/demo."
            )
        return RunDirectory(self.config.out)

    @cached_property
    def setup(self) -> ResolvedRun:
        """The tokenizer, the batches, and the config with every size resolved."""
        self._start_runtime()
        with report_in_memory_errors():
            checkpoint = self.run.open_latest_checkpoint() if self.config.out else None
            return resolve_run(self.config, checkpoint, get_objective)

    @cached_property
    def engine(self) -> Engine:
        setup = self.setup
        config = setup.config
        if self._custom_loss and setup.objective.constraints.requires_init:
            raise UserError(
                f"objective={config.objective} takes no loss of your own. Leave that out."
            )
        topology = Topology.from_local_devices()
        workload = Workload.from_objective(
            config, setup.objective, setup.train, self._custom_optimizer, self._custom_loss
        )
        # Auxiliary models load first, so that their errors precede the slow compilation.
        mesh = topology.build_mesh(config.mesh)
        for component in workload.components.to_list():
            component.load_models(mesh, self.config, self._functions)

        stored_kernels = setup.checkpoint.progress["attention"] if setup.checkpoint else {}
        stored_kernel = stored_kernels.get(topology.accelerator.kind)
        saved_kernel = migration.from_stored_kernel(stored_kernel) if stored_kernel else None
        engine = ExecutionPlanner(config, workload, topology, saved_kernel).build_engine()
        if engine.mesh != mesh:  # the planner increased mesh.context
            for component in workload.components.to_list():
                component.load_models(engine.mesh, self.config, self._functions)
        return engine

    def train(self) -> MetricsRecord:
        """Trains to the end, and writes the report and, if transformers has the family, `hf/`.

        Returns:
            The last metrics record.
        """
        self._start_runtime()
        run = self.run
        with run.claim():
            vars(self).pop("setup", None)  # the run directory may have changed since it was read
            setup = self.setup
            self._cached_params = None
            self._rerun_interrupted_evaluation(run)
            has_early_stopping = any(isinstance(x, EarlyStopping) for x in self._callbacks)
            if has_early_stopping and setup.eval is None:
                raise UserError(f"EarlyStopping cannot work. {_NO_VALIDATION}")

            verified_checkpoint = None
            if setup.is_finished:
                log_info(f"{run.path} has already done its {setup.completed_steps:,} steps.")
            else:
                self._run_remaining_steps(run)
                # The hosts have just read the last checkpoint back to compute its checksums.
                last_step = hosts.run_on_primary_and_broadcast(run.list_steps)[-1]
                verified_checkpoint = run.checkpoints / str(last_step)
            with skip_verification(verified_checkpoint):
                return hosts.run_on_primary_and_broadcast(lambda: self._write_results(run))

    def evaluate(self, data: Data | None = None) -> dict[str, float]:
        """Returns the metrics of the run's model on `data`, by default the validation data."""
        setup = self.setup
        if data is None:
            if setup.eval is None:
                raise UserError(_NO_VALIDATION)
            return validate_run(setup, self.engine, self._get_params(), self._compute_metrics)
        paths = to_paths(data, get_read_fields(setup.objective.dataset_format, setup.config.data))
        with report_in_memory_errors():
            batches = build_extra_eval_batches(setup, to_path_list(paths))
        engine = self.engine
        params = self._get_params()
        engine.components.preparer.prepare_eval_data(engine, setup.context, params, batches)
        return engine.validate(params, batches, setup.corpus.tokenizer, self._compute_metrics)

    def predict(self, data: Data, **options: Any) -> list[dict[str, Any]]:
        """Runs the run's model on new inputs.

        Args:
            data: Records or texts.
            **options: Those of `Model.generate`. Decoding is greedy by default.

        Returns:
            For each input, a classifier's `label`, `score` and `logits`, or a generated `text`.
        """
        config = self.setup.config
        tokenizer = set_template_defaults(self.setup.corpus.tokenizer, config.data.template_args)
        context_length = get_context_length(config)
        model = self.engine.get_device_model(self._get_params(), tokenizer, context_length)
        records = list(iter_input_records(config.data, data))
        return self.setup.objective.predict_records(model, config, records, **options)

    def export(
        self, out: str | Path, dtype: str | None = None, format: str = "hf"
    ) -> storage.AnyPath:
        """Writes the run's model for transformers, or with `format` for peft or as gguf."""
        output_path = hosts.run_on_primary_and_broadcast(
            lambda: str(export(str(self.run.path), out, dtype, format=format))
        )
        return storage.resolve_path(output_path)

    def batch(self, step: int) -> Batch:
        """Returns the arrays that `step` trains on."""
        if step < 1:
            raise UserError(f"There is no step {step}: steps count from 1.")
        if step <= self.setup.train.start_offset.step:
            raise UserError(
                f"Step {step} belongs to the run that this one branched from, "
                f"{self.config.resume_from}."
            )
        batch = self.setup.train.get_batch(step)
        return {name: array for name, array in batch.items() if array.dtype != object}

    def _start_runtime(self) -> None:
        cluster.join_cluster(self.config.cluster)
        runtime.start_backend(host_offload=self.config.train.remat == "offload")
        _check_hosts_have_same_settings(self.config)
        runtime.enable_compilation_cache(get_cache_root(self.config))

    def _run_remaining_steps(self, run: RunDirectory) -> None:
        setup = self.setup
        display.log_run_summary(setup, self.engine)

        def rewind_run() -> None:
            run.rewind(setup.completed_steps if run.list_steps() else 0, setup.config.to_yaml())

        hosts.run_on_primary_and_broadcast(rewind_run)
        checkpoint = setup.checkpoint
        if checkpoint and not setup.saved_progress:
            hosts.run_on_primary_and_broadcast(lambda: run.copy_ancestor_metrics(checkpoint))
        try:
            state = run_steps(
                setup, self.engine, self._load_state(), run, self._compute_metrics, self._callbacks
            )
        except BaseException as error:
            del self.setup  # its checkpoint is no longer the latest
            if isinstance(error, TrainingError) and hosts.get_host_index() == 0:
                with suppress(OSError):  # a full disk must not mask the original error
                    write_report(run)
            raise
        self._cached_params = None if setup.config.checkpoint.best else state.params

    def _rerun_interrupted_evaluation(self, run: RunDirectory) -> None:
        """Completes the last metrics record, if a signal interrupted its evaluation."""
        setup = self.setup
        step = setup.completed_steps
        if not (setup.checkpoint and setup.should_evaluate(step)):
            return

        def is_evaluation_missing() -> bool:
            records = run.read_metrics()
            return any(record["step"] == step and "eval_loss" not in record for record in records)

        if hosts.run_on_primary_and_broadcast(is_evaluation_missing):
            params = self._restore_params(setup.checkpoint)
            metrics = validate_run(setup, self.engine, params, self._compute_metrics)
            hosts.run_on_primary_and_broadcast(lambda: run.amend_metrics(step, metrics))

    def _write_results(self, run: RunDirectory) -> MetricsRecord:
        """Writes the report and `hf/` unless they are current, and returns the last record."""
        runtime.release_memory()
        setup = self.setup
        config = setup.config
        is_exportable = get_family(config.model).architecture is not None
        has_results = run.report.exists() and (run.hf.exists() or not is_exportable)
        if not (setup.is_finished and has_results):
            write_report(run)
        if is_exportable and not (run.hf / "config.json").exists():
            model = open_model(str(run.path))
            export(model, str(run.hf), choose_export_dtype(model, config.train.precision))

        records = run.read_metrics()
        last_record = records[-1] if records else {"step": setup.completed_steps}
        model_step = last_record["step"]
        if config.checkpoint.best:
            model_step = run.open_model_checkpoint().step
            log_info(f"The best checkpoint is that of step {model_step:,}.")
        display.warn_about_regression(records, model_step)
        if not is_exportable:
            log_info(
                f"transformers has no architecture for model.family={config.model.family}, "
                "so the run has no hf/ directory."
            )
        model_path = run.hf if is_exportable else run.path
        log_info(f"The model is in {model_path}, and its curves in {run.report}.")
        return last_record

    def _get_params(self) -> Params:
        """Returns the run's latest parameters, or with `checkpoint.best` its best ones."""
        if self._cached_params is None:
            checkpoint = self.setup.checkpoint
            tracks_best = self.setup.config.checkpoint.best and self.config.out
            if tracks_best and hosts.run_on_primary_and_broadcast(self.run.list_steps):
                checkpoint = self.run.open_model_checkpoint()
            if checkpoint:
                self._cached_params = self._restore_params(checkpoint)
            else:
                self._cached_params = self._load_state().params
        return self._cached_params

    def _restore_params(self, checkpoint: Checkpoint) -> Params:
        params = checkpoint_state.restore_params(self.engine, checkpoint)
        self._start_components(params, checkpoint)
        return params

    def _load_state(self) -> TrainState:
        """Returns the state before the next step: from the checkpoint, `init` or the seed."""
        engine = self.engine
        checkpoint = self.setup.checkpoint
        init = self.setup.init
        if checkpoint:
            self._check_custom_components(checkpoint)
            state = checkpoint_state.restore_state(engine, checkpoint)
        elif init:
            state = engine.init_state(init.load_weights(engine.step.spec, engine.mesh, engine.seed))
        else:
            state = engine.init_state()
        self._start_components(state.params, checkpoint)
        return state

    def _start_components(self, params: Params, checkpoint: Checkpoint | None) -> None:
        for component in self.engine.components.to_list():
            component.on_train_begin(self.engine, self.setup.context, params, checkpoint)

    def _check_custom_components(self, checkpoint: Checkpoint) -> None:
        current_components = set(self.engine.step.custom_components)
        changed = current_components ^ set(checkpoint.progress["own"])
        if not self.setup.saved_progress:
            # A branch may change the loss, but not the optimizer whose state it restores.
            changed.discard("loss")
        if changed:
            name = min(changed)
            preposition = "without" if name in current_components else "with"
            raise UserError(
                f"{checkpoint.directory} was trained {preposition} `{name}=`. "
                "Resume with the same arguments to Trainer, or start a new run with init."
            )


def _convert_data_to_paths(
    config: Config, train_data: Data | None, eval_data: Data | None
) -> dict[str, Any]:
    """Returns values of `data.train` and `data.eval` for the arguments that are not None."""
    if train_data is None and eval_data is None:
        return {}
    # A run that resumes or branches inherits the stored settings, which decide what is read.
    stored_config = RunDirectory(config.out).read_config() if config.out else None
    if not stored_config and config.resume_from:
        stored_config = RunDirectory(config.resume_from).read_config()
    objective_config = config
    stored_paths = []
    if stored_config:
        stored_paths = list(itertools.chain(*stored_config.data.sources))
        stored_paths += to_path_list(stored_config.data.eval or [])
        if "objective" not in config.given():
            objective_config = stored_config
    overrides = config.data.model_dump(
        include={"text_field", "label_field", "fields"}, exclude_defaults=True
    )
    data_config = (stored_config or config).data.model_copy(update=overrides)
    fields = get_read_fields(get_objective(objective_config).dataset_format, data_config)

    paths = {}
    if train_data is not None:
        max_tokens = config.data.max_tokens or data_config.max_tokens
        warning_bytes = get_warning_threshold_bytes(config)
        paths["data.train"] = to_paths(train_data, fields, stored_paths, max_tokens, warning_bytes)
    if eval_data is not None:
        paths["data.eval"] = to_paths(eval_data, fields, stored_paths)
    return paths


def _check_hosts_have_same_settings(config: Config) -> None:
    settings = {
        key: value for key, value in config.flat().items() if not key.startswith("cluster.")
    }
    primary_settings, *other_settings = hosts.run_and_all_gather(lambda: settings)
    for host_index, host_settings in enumerate(other_settings, 1):
        differences = [
            f"{key} is {value} and {host_settings[key]}"
            for key, value in primary_settings.items()
            if value != host_settings[key]
        ]
        if differences:
            raise UserError(
                f"Hosts 0 and {host_index} differ: {'; '.join(differences)}. "
                "Start all with the same settings."
            )
