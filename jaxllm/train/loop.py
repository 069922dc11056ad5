"""The training loop."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from jaxllm.console import log_info, log_warning, show_progress
from jaxllm.data.batching.prefetch import prefetch_batches
from jaxllm.errors import DivergenceError, RewardError
from jaxllm.model.spec import Params
from jaxllm.parallel import hosts
from jaxllm.runs.metrics import MetricsRecord
from jaxllm.runs.profile import profile_steps
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.runs.saver import Saver
from jaxllm.runs.trackers import open_trackers
from jaxllm.train import checkpoint_state, display
from jaxllm.train.callbacks import Callback, CallbackRunner
from jaxllm.train.components import ComputeMetrics, ShouldStop
from jaxllm.train.engine import Engine
from jaxllm.train.metrics import MetricsCollector
from jaxllm.train.preemption import PreemptionHandler
from jaxllm.train.run_evaluation import generate_samples, get_rollout_samples, validate_run
from jaxllm.train.setup.resolved_run import ResolvedRun
from jaxllm.train.step.optimizer import get_learning_rate
from jaxllm.train.step.train_step import TrainState

MAX_CONSECUTIVE_SKIPPED_STEPS = 10


def run_steps(
    setup: ResolvedRun,
    engine: Engine,
    state: TrainState,
    run: RunDirectory,
    compute_metrics: ComputeMetrics | None = None,
    callbacks: Sequence[Callback] = (),
) -> TrainState:
    """Trains until the last step, a signal or a callback's stop. All hosts take the same branches.

    Args:
        setup: The resolved settings and data.
        engine: Runs the steps.
        state: The state after `setup.completed_steps`. It is donated.
        run: Receives the metrics and the checkpoints.
        compute_metrics: The user's function of the validation predictions.
        callbacks: Are called at each logged step.

    Returns:
        The final state.

    Raises:
        DivergenceError: If the gradients or the validation loss stay non-finite.
    """
    config = setup.config
    assert config.data.seq_len
    steps = setup.remaining_steps
    progress = setup.checkpoint.progress if setup.checkpoint else {}
    collector = MetricsCollector(engine, config.data.seq_len, progress)
    resumed_checkpoint = setup.checkpoint if setup.saved_progress else None
    saver = Saver(run, config, setup.corpus.tokenizer, setup.is_milestone, resumed_checkpoint)
    callback_runner = CallbackRunner(config.checkpoint, callbacks, run, setup.saved_progress)
    last_saved_step = setup.completed_steps

    def save_checkpoint(record: MetricsRecord) -> None:
        progress = setup.get_progress(record) | callback_runner.to_record()
        progress |= checkpoint_state.get_engine_progress(engine)
        arrays = checkpoint_state.get_checkpoint_arrays(engine, state)
        saver.save(arrays, progress, partial(checkpoint_state.get_frozen_arrays, engine, state))

    @contextmanager
    def save_on_reward_failure(
        completed_step: int, record: MetricsRecord | None = None
    ) -> Iterator[None]:
        """A reward fails before any update, so `state` is still that of `completed_step`."""
        try:
            yield
        except RewardError:
            if record:
                log_record(record, True)
            counters = collector.get_counters(completed_step)
            if last_saved_step < completed_step and not collector.consecutive_skipped_steps:
                save_checkpoint(counters)
            raise

    with (
        PreemptionHandler(config.checkpoint.minutes, saver.raise_if_failed) as preemption,
        open_trackers(run, config, setup.completed_steps) as log_record,
        saver,
        prefetch_batches(partial(engine.fetch_inputs, setup.train), steps) as prefetched_inputs,
        show_progress(setup.steps) as update_progress,
        profile_steps(config.train.profile, str(run.path / "profile")) as update_profiler,
    ):
        initial_losses = _evaluate_initial_model(setup, engine, state.params, preemption.poll)
        collector.restart_clock()
        for step, inputs in zip(steps, collector.time_data_wait(prefetched_inputs), strict=True):
            learning_rate = get_learning_rate(config.optimizer, step, setup.steps)
            update_profiler(step, state)
            with save_on_reward_failure(step - 1):
                state, batch, metrics = engine.run_step(state, inputs, step, learning_rate)
            collector.add_step(batch, metrics)
            preemption.poll()
            if not (setup.should_log(step) or preemption.save_due):
                continue

            record = collector.build_record(step, learning_rate)
            if step == 1:
                record |= initial_losses
            status = display.format_status(record, setup.steps, collector.seconds_per_step)
            update_progress(step, status)
            if setup.should_evaluate(step) and not preemption.signal:
                with save_on_reward_failure(step, record):
                    record |= validate_run(
                        setup, engine, state.params, compute_metrics, preemption.poll
                    )
                samples = [] if preemption.signal else generate_samples(setup, engine, state.params)
                if samples:
                    record["samples"] = samples
                display.log_evaluation(record)
            elif get_rollout_samples(engine) and setup.should_save(step):
                record["samples"] = get_rollout_samples(engine)

            is_save_requested = callback_runner.run_callbacks(record)
            is_save_due = is_save_requested or setup.should_save(step) or preemption.save_due
            is_last_step = step == setup.steps or callback_runner.stopped
            log_record(record, is_save_due)
            skipped_steps = collector.consecutive_skipped_steps
            if skipped_steps:
                saver.raise_if_failed(wait=True)
            _check_divergence(record, skipped_steps, is_last_step, run)
            # Weights with non-finite gradients must not evict a good checkpoint.
            may_save = is_last_step or callback_runner.is_best(step) or not skipped_steps
            if is_save_due and may_save:
                save_checkpoint(record)
                last_saved_step = step
                preemption.record_save()
            if preemption.signal or callback_runner.stopped:
                break
            collector.restart_clock()

    if callback_runner.stopped:
        log_info(f"A callback ended the run at step {step:,}.")
    if preemption.signal:
        log_info(
            f"Stopped at step {step:,}. {_describe_latest_checkpoint(run)} "
            "Run the same command to resume."
        )
        preemption.raise_signal()
    return state


def _evaluate_initial_model(
    setup: ResolvedRun, engine: Engine, params: Params, should_stop: ShouldStop
) -> MetricsRecord:
    """Returns the validation losses of the model in `init`, which are the run's baseline."""
    if not (setup.init and setup.eval):
        return {}
    metrics = validate_run(setup, engine, params, should_stop=should_stop)
    if not metrics:
        return {}
    display.log_evaluation({"step": 0} | metrics)
    loss_keys = ["eval_loss", *(f"eval_{name}_loss" for name in setup.eval_sets)]
    return {f"initial_{key}": metrics[key] for key in loss_keys}


def _check_divergence(
    record: MetricsRecord, consecutive_skipped_steps: int, is_last_step: bool, run: RunDirectory
) -> None:
    step = record["step"]
    max_skipped_steps = 2 if is_last_step else MAX_CONSECUTIVE_SKIPPED_STEPS
    if consecutive_skipped_steps >= max_skipped_steps:
        reason = f"the last {consecutive_skipped_steps} steps had non-finite gradients"
    elif not math.isfinite(record.get("eval_loss", 0)):
        reason = "the validation loss is non-finite"
    else:
        if consecutive_skipped_steps:
            log_warning(f"Step {step} had a non-finite gradient, and its update was skipped.")
        return
    raise DivergenceError(
        f"Training diverged at step {step}: {reason}. {_describe_latest_checkpoint(run)} "
        "Try a lower optimizer.lr or a longer warm-up."
    )


def _describe_latest_checkpoint(run: RunDirectory) -> str:
    saved_steps = hosts.run_on_primary_and_broadcast(run.list_steps)
    if saved_steps:
        return f"The checkpoint of step {saved_steps[-1]} is intact."
    return "No checkpoint had been saved."
