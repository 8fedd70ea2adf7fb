"""HDFS in memory. Each call takes time, so a process can die between any two of them."""

import io

from yarn_gpu.storage.store import OutageError, Store, StoreFullError

HOST = "hdfs"


class Storage:
    def __init__(self, world):
        self.world = world
        # By URL.
        self.files = {}
        # While it is out of reach, a call waits this long before it fails.
        self.patience_s = world.rng.choice((0.1, 3, 45))
        # So many of the next writes work, but are answered with an error.
        self.answers_to_lose = 0
        # With "safe mode" it takes no change, and with "quota" no more bytes.
        self.refusals = []

    def reach(self):
        world = self.world
        clock = world.clock
        clock.block(0.002 + 0.03 * world.rng.random())
        give_up_s = clock.now_s + self.patience_s
        while not world.network.reaches(clock.process.host, HOST):
            if clock.now_s >= give_up_s:
                raise OutageError("the NameNode does not answer")
            clock.block(min(2, self.patience_s))

    def wrote(self, path):
        self.world.moment("record" if "/records/" in path else "write", self.world.clock.process)
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            self.world.count("storage answer lost", path)
            self.world.harm_by_storage(0)
            raise OutageError("the NameNode's answer was lost")
        self.world.clock.block(0.001)

    def under(self, url):
        prefix = url + "/"
        return [path for path in self.files if path.startswith(prefix) or path == url]


class MemoryStore(Store):
    def __init__(self, storage, url, *, is_direct=False):
        """The checks read with `is_direct`, which takes no time and meets no fault."""
        self._storage, self.url, self._is_direct = storage, url, is_direct

    def _reach(self, path, *, changes=False):
        if not self._is_direct:
            self._storage.reach()
        if changes and "safe mode" in self._storage.refusals:
            raise OutageError("the NameNode is in safe mode")
        return f"{self.url}/{path}".rstrip("/")

    def make_folder(self, mode):
        self._reach("", changes=True)

    def create_from(self, path, source):
        storage, world = self._storage, self._storage.world
        if path.startswith("files/attempt-") or (".partial-" in path and "/." not in path):
            world.moment("upload", world.clock.process)
            world.clock.block(world.rng.choice((0.01, 0.2, 1.5)))
        data, path = source.read(), self._reach(path, changes=True)
        if path in storage.files:
            raise FileExistsError(f"{path} exists")
        if "quota" in storage.refusals and data:
            raise StoreFullError("the quota of /jobs is exceeded")
        storage.files[path] = data
        storage.world.promises.file_created(path)
        storage.wrote(path)

    def open(self, path):
        if (path := self._reach(path)) not in self._storage.files:
            raise FileNotFoundError(path)
        return io.BytesIO(self._storage.files[path])

    def _names(self, path):
        folder = self._reach(path)
        return list({p[len(folder) + 1 :].partition("/")[0] for p in self._storage.under(folder)})

    def remove(self, path):
        for each in self._storage.under(self._reach(path, changes=True)):
            self._storage.world.promises.file_removed(each)
            del self._storage.files[each]

    def move(self, source, target):
        storage, source = self._storage, self._reach(source, changes=True)
        target = f"{self.url}/{target}"
        if storage.under(target):
            raise FileExistsError(f"{target} exists")
        if not (paths := storage.under(source)):
            raise FileNotFoundError(source)
        for path in paths:
            storage.world.promises.file_removed(path)
            storage.files[target + path.removeprefix(source)] = storage.files.pop(path)
        storage.wrote(target)
