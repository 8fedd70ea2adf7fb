import json

import pytest

from yarn_gpu import JobSpec, ResourceRequest, Role, load_spec
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec.job_file import override_spec
from yarn_gpu.v1 import spec_pb2

JOB = """\
command: python train.py
launcher: torch
workers: 2
resources: {gpus: 4, memory: 8GiB}
env: {A: job, B: job}
params: {data: a b}
roles:
  store:
    command: [serve, "${params.data}"]
    workers: 1
    resources: {cpus: 8}
    ranks_per_worker: 3
    env: {B: 2}
    node_label: cpu
    helper: true
  learner:
  actor: {workers: 3}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "job.yaml").write_text(text)
        return load_spec(tmp_path / "job.yaml", overrides)

    return load


def test_the_jobs_keys_are_the_defaults_of_a_role(load):
    spec = load(JOB)
    learner, store = spec.for_role("learner"), spec.for_role("store")
    assert (learner.command, learner.workers, learner.ranks_for(4)) == ("python train.py", 2, 4)
    assert (learner.resources, learner.env) == (spec.resources, {"A": "job", "B": "job"})
    assert (store.argv(), store.workers, store.node_label) == (["serve", "a b"], 1, "cpu")
    assert (store.resources, store.env) == (ResourceRequest(cpus=8), {"A": "job", "B": "2"})


def test_roles_keep_their_order_in_every_form(load):
    spec = load(JOB)
    message = spec_pb2.JobSpec.FromString(spec.to_proto().SerializeToString())
    sent = {field.name for field, _ in message.roles[0].ListFields()}
    assert set(spec_pb2.Role.DESCRIPTOR.fields_by_name) - sent == {"shell"}
    for copy in (JobSpec.from_proto(message), load(json.dumps(spec.to_dict()))):
        assert copy == spec
        assert copy.role_names() == ["learner", "actor", "store"]


def test_a_job_needs_no_command_if_every_role_has_one(load):
    spec = load("roles: {a: {command: x}, b: {command: [y]}}")
    assert JobSpec.from_proto(spec.to_proto()) == override_spec(spec, []) == spec


def test_tensorflows_chief_comes_first_and_its_ps_is_a_helper_unless_the_job_says_otherwise():
    roles = {name: Role() for name in ("ps", "evaluator", "worker", "chief")}
    spec = JobSpec(command="x", launcher="tensorflow", roles=roles)
    assert spec.role_names() == ["chief", "worker", "evaluator", "ps"]
    assert list(filter(spec.is_helper, roles)) == ["ps"]
    ending = JobSpec(command="x", launcher="tensorflow", roles={"ps": Role(helper=False)})
    assert not JobSpec.from_proto(ending.to_proto()).is_helper("ps")
    assert not JobSpec(command="x", roles=roles).is_helper("ps")


def test_set_changes_a_role_or_adds_one(load):
    spec = load(JOB, "roles.learner.workers=5", "roles.actors={workers: 7}")
    assert [spec.for_role(name).workers for name in spec.role_names()] == [5, 3, 7, 1]
    assert override_spec(spec, ["roles.store.env.C=1"]).roles["store"].env == {"B": "2", "C": "1"}


def test_setting_one_resource_of_a_role_keeps_those_that_it_had_from_the_job(load):
    overrides = [f"roles.{name}.resources.cpus=3" for name in ("learner", "actor", "store")]
    for spec in (load(JOB, *overrides), override_spec(load(JOB), overrides)):
        sizes = [spec.for_role(name).resources for name in spec.role_names()]
        kept = ResourceRequest(gpus=4, cpus=3, memory_mib=8192)
        assert sizes == [kept, kept, ResourceRequest(cpus=3)]


def test_a_sweep_may_vary_a_param_that_only_a_role_uses(load):
    spec = load("sweep: {grid: {n: [1, 2]}}\nroles: {a: {command: [x, '${params.n}']}}")
    assert [job.for_role("a").argv() for job in spec.jobs()] == [["x", "1"], ["x", "2"]]


def test_a_helper_may_have_a_launcher_of_its_own(load):
    spec = load(JOB + "  judge: {command: torchrun --standalone eval.py, helper: true}")
    assert spec.for_role("judge").ranks_for(4) == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("roles.acter.workers=1", "roles.acter: the job has no such role; did you mean 'roles.act"),
        ("roles.actor.workers=0", "roles.actor.workers: must be from 1 to 4096, not 0"),
        ("roles.actor.gpus=1", "roles.actor.gpus: unknown key"),
        ("roles.actor.workers=2000", "roles.actor.workers: the role has 8000 ranks"),
        ("roles.x={workers: 4096, resources: {}}", "roles: the job has 4102 workers"),
        ("roles.actor.env.RANK=0", "roles.actor.env.RANK: RANK is reserved"),
        ("roles.actor.env.C=${params.no}", "roles.actor.env.C: ${params.no} is not defined"),
        ("roles.actor.node_label=a b", "roles.actor.node_label: 'a b' is not a YARN node label"),
        ("roles.actor.command=torchrun a.py", "roles.actor.command: `launcher: torch` already st"),
        ("roles.actor.command=sh -c 'x ${params.data}'", "roles.actor.command: "),
        ("command=mpirun a", "command: for the role learner: `launcher: torch` already starts 20"),
        ("command=", "roles.learner.command: is empty or missing"),
        ("roles={a: {helper: true}}", "roles: every role is a helper"),
        ("roles={a-b: {}, A_B: {}}", "roles.A_B: this role and a-b would both set YARN_GPU_HOSTS_"),
        ("roles={a b: {}}", "roles: 'a b' is not a role's name"),
        ("roles={'': {}}", "roles: '' is not a role's name"),
        ("min_workers=1", "min_workers: a job with roles has a fixed size"),
        ("launcher=tensorflow", "roles.store: under `launcher: tensorflow` a role is a task type"),
    ],
)
def test_a_wrong_role_is_refused_by_its_key(load, override, message):
    with pytest.raises(BadInputError) as error:
        load(JOB, override)
    assert message in str(error.value)


def test_tensorflow_takes_one_chief(load):
    with pytest.raises(BadInputError, match=r"job.yaml:4: roles.chief.workers: TensorFlow takes"):
        load("command: x\nlauncher: tensorflow\nworkers: 2\nroles: {chief: {}, worker: {}}")


def test_a_message_that_lists_a_role_twice_is_refused():
    with pytest.raises(BadInputError, match=r"roles\.a: is listed twice"):
        JobSpec.from_proto(spec_pb2.JobSpec(shell="x", roles=[{"name": "a"}, {"name": "a"}]))
