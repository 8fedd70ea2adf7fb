"""Why a job waits, in the protocol's terms."""

from yarn_gpu.v1.api_pb2 import ExplainJobResponse
from yarn_gpu.v1.job_pb2 import JobState
from yarn_gpu_scheduler.core.explain.messages import smaller_gang
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.engine.engine import Service


def explain_job(service: Service, job: Job) -> ExplainJobResponse:
    now_s = service.clock.now_s()
    why = service.core.explain(job, now_s)
    response = ExplainJobResponse(
        job_id=job.id,
        state=JobState.Value(f"JOB_STATE_{job.state}"),
        reason=why.reason,
        message=why.message,
        nodes=why.nodes,
        warnings=job.status.warnings,
    )
    if why.position:
        response.position, response.no_estimate = why.position, why.no_estimate
        if why.start_s is not None:
            response.start_time.FromMilliseconds(int(service.clock.to_wall_s(why.start_s) * 1000))
            response.start_in.CopyFrom(wire.duration(why.start_s - now_s))
    return response


def explain_unsubmitted(service: Service, job: Job) -> ExplainJobResponse:
    response = explain_job(service, job)
    response.ClearField("job_id")
    if not response.reason:
        response.ClearField("position")
        if len(response.nodes) < job.workers:
            response.warnings.append(smaller_gang(len(response.nodes), job.workers))
    return response
