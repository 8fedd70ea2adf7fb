"""What format_3_job.json holds, in today's classes. No field of the release has its default.

The release wrote that file, so never edit it. If a field is renamed, give the journal a migration
and change the name here.
"""

from yarn_gpu_scheduler.core.model import gangs, jobs, training
from yarn_gpu_scheduler.core.model.jobs import EndReason
from yarn_gpu_scheduler.core.model.resources import Resources

_FAILURE = jobs.RankFailure(
    rank=3, host="n2", exit_code=139, signal="SIGSEGV", last_lines=("é", "")
)
_OUTCOME = jobs.Outcome(
    reason=EndReason.RANK_FAILED, message="Rank 3 failed.", failure=_FAILURE, exits_confirmed=True,
    run_s=4.5, attempt=1, worker=5,
)  # fmt: skip
_GPU = jobs.Gpu(
    uuid="GPU-1", model="A100", simulated=True, memory_mib=40960, near=(0, 6),
    defect="has memory errors", occupied="has 12GiB in use",
)  # fmt: skip


def _slots(size, ranks):
    return gangs.slots_on([gangs.Group(2, size, ranks)], ("n1", "n2"))


_ALLOCATION = jobs.Allocation(
    number=7, slots=_slots(Resources(26, 27, 28), 30), start_s=8.5, deadline_s=9.5,
    ended_attempt=10, yields_to_earlier=True, misplaced=True,
    application_id="application_1_0001", master_node="n3", claim_s=11.5,
    granted_s={0: 12.5, 1: 13.5}, delay="The queue is full.", outcome=_OUTCOME, unfenced=True,
    release_s=14.5, end_s=15.5,
)  # fmt: skip
_ATTEMPT = jobs.Attempt(
    number=1, allocation=7, slots=_slots(Resources(1, 27, 28), 17), gpus=((_GPU,), (_GPU,)),
    start_s=16.5, stop_at_s=18.5, stop_reason=EndReason.TIME_SLICE, end_s=19.5,
    outcome=_OUTCOME, resumed_from="step-20", saved="step-21", saved_s=22.5,
    warnings=("A save failed.",), save_requests=24, save_answered=23, save_error="No room.",
)  # fmt: skip
_CHECKPOINT = training.Checkpoint(
    name="step-21", place="hdfs:///saves/step-21", step=21, attempt=1, size_bytes=2**40,
    sha256="ab12", create_s=25.5, metrics={"loss": 0.25, "norm": None},
)  # fmt: skip
_GROUP = gangs.Group(
    workers=48, size=Resources(26, 27, 28), ranks_per_worker=30, min_workers=1,
    constraints=gangs.Constraints(
        gpu_model="a100", min_gpu_memory_mib=36, label="fast", avoid=("n4",)
    ),
)  # fmt: skip
_REQUEST = jobs.JobRequest(
    groups=(_GROUP,), queue="night", priority=-31, time_limit_s=32.5, time_slice_s=33.5,
    can_save=True, grace_s=34.5, retries=35, devices=("GPU-1", "GPU-2"),
)  # fmt: skip
_STATUS = jobs.JobStatus(
    state=jobs.State.FAILED, reason="RANK_FAILED", message="It has no retry left.", end_s=38.5,
    warnings=("It is large.",), requeue_s=39.5, stop=EndReason.PREEMPTED,
    stop_grace_s=40.5, stop_deadline_s=41.5, stop_message="It gives way to job 41.",
    displaced_s=43.5, slice_stop_s=46.5,
    progress=training.Progress(
        step=54, total_steps=55, metrics={"loss": 0.125, "norm": None}, time_left_s=56
    ),
    checkpoint=_CHECKPOINT, save_s=57.5, resume_request_id="again", restored=True,
    after=(jobs.Condition(target="40-bcdfg", ending="succeeded"),), gated=True,
)  # fmt: skip
_RETRY = jobs.RetryState(
    not_before_s=44.5, failed_on=("n2",), avoid_nodes_until_s=45.5, no_preemption_until_s=47.5,
    retries_spent=49, infra_failures=50, ungranted_placements=51, idle_slices=52, highest_step=53,
)  # fmt: skip
JOB = jobs.Job(
    id="42-kxmfq", number=42, owner="user1", submit_s=29.5, request=_REQUEST, status=_STATUS,
    retry=_RETRY,
    sweep=jobs.Sweep(
        id="sweep-42-kxmfq", name="tuning", size=58, max_running=59, metric="loss", direction="min"
    ),
    allocations=[_ALLOCATION], attempts=[_ATTEMPT],
)  # fmt: skip
