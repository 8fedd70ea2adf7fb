"""Which of the folders in ~/.skein are removed."""

from types import SimpleNamespace

from yarn_gpu.storage.store import open_store
from yarn_gpu_scheduler.backends.yarn import staging
from yarn_gpu_scheduler.hadoop.resource_manager import YarnApplication

TAG = "yarn-gpu-scheduler-abc"
WORKER = {"node0.sh": "exec python runtime yarn_gpu.worker"}
OURS = WORKER | {".skein.proto": f"tags {TAG}"}
OTHER_SCHEDULERS = WORKER | {".skein.proto": "tags yarn-gpu-scheduler-xyz"}
# What each folder holds, and the state and the tag that YARN shows, if it knows the application.
FOLDERS = {
    "application_1_1": (OURS, ("KILLED", TAG)),
    "application_1_2": (OURS, ("RUNNING", TAG)),
    "application_1_3": (OTHER_SCHEDULERS, ("FINISHED", "yarn-gpu-scheduler-xyz")),
    "application_1_4": (OURS, None),
    "application_1_5": (WORKER, None),
    "application_1_6": (OTHER_SCHEDULERS, None),
    "application_1_7": ({"dask.sh": "dask worker"}, None),
    "notes": (OURS, None),
}


def test_only_ours_go_and_those_that_yarn_does_not_know_only_after_a_wait(tmp_path, monkeypatch):
    store = open_store(str(tmp_path))
    for name, (files, _) in FOLDERS.items():
        for file, text in files.items():
            store.create(f"{name}/{file}", text.encode())

    def application(name):
        if shown := FOLDERS[name][1]:
            return YarnApplication(name, shown[0], frozenset(shown[1:]), "default", "", "user1")
        return None

    cleaner = staging.StagingCleaner(SimpleNamespace(application=application), TAG, lambda _: store)
    cleaner.note_running([application("application_1_2")])
    for _ in range(2):
        cleaner.clean()
        assert FOLDERS.keys() - store.names("") == {"application_1_1"}
    monkeypatch.setattr(staging, "UNKNOWN_FOR_S", 0)
    cleaner.clean()
    assert FOLDERS.keys() - store.names("") == {f"application_1_{n}" for n in (1, 4, 5)}
