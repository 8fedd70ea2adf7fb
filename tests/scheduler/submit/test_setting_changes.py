from yarn_gpu.spec import JobSpec
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.submit.setting_changes import record_changes


def test_changed_added_and_removed_settings_and_new_code_are_recorded():
    before = JobSpec(name="old", command="true", env={"GONE": "1", "LONG": "a" * 1000})
    after = JobSpec(name="new", command="true", env={"EMPTY": "", "LONG": "b"}, workers=2)
    task = Task(spec=after.to_proto(), snapshot_id="f" * 64)
    record_changes(task, before, "e" * 64, attempts=0)
    assert not task.changes
    record_changes(task, before, "e" * 64, attempts=3)
    assert {each.after_attempt for each in task.changes} == {3}
    assert {each.key: (each.before, each.after) for each in task.changes} == {
        "code": ("e" * 12, "f" * 12),
        "env.EMPTY": ("", '""'),
        "env.GONE": ("1", ""),
        "env.LONG": ("a" * 300 + "…", "b"),
        "workers": ("1", "2"),
    }
