"""An object store in memory, at `store://`, in which any one call can be made to go wrong."""

import itertools
from pathlib import Path

import fsspec


class Store:
    """The contents and the faults, which all clients share.

    Attributes:
        faults: By the number of a call: `"fail"`, `"drop"` (do nothing and report success), or `"fail late"`.
        permission: What gcsfs may do: `"all"`, `"objects"` (but not read the bucket's settings), or `"prefix"`.
    """

    def __init__(self):
        self.objects, self.faults, self.calls = {}, {}, []
        self.permission, self.may_delete, self.before_write = "all", True, lambda path: None
        self.generations = itertools.count()
        fsspec.register_implementation("store", type("Client", (_Client,), {"store": self}), clobber=True)

    def contents(self):
        return {path: data for path, (data, _) in self.objects.items()}

    def put(self, path, data):
        self.objects[path] = data, next(self.generations)

    def call(self, name, action, nothing=None):
        self.calls.append(name)
        fault = self.faults.pop(len(self.calls) - 1, None)
        result = action() if fault in (None, "fail late") else nothing
        if fault in ("fail", "fail late"):
            raise OSError("Service Unavailable")
        return result


class _Client(fsspec.AbstractFileSystem):
    protocol = "store"
    async_impl = True  # as the clients of object stores have it

    def _entries(self, path):
        if path.partition("/")[0] != "bucket":
            raise FileNotFoundError(path)
        if path == "bucket" and self.store.permission == "prefix":
            raise OSError(f"Forbidden: b/{path}/o")
        found = {}
        for name in [name for name in list(self.store.objects) if name.startswith(f"{path}/")]:
            child = f"{path}/{name.removeprefix(f'{path}/').partition('/')[0]}"
            found[child] = (
                self._file(name) if child == name else {"name": child, "type": "directory", "size": 0}
            )
        return list(found.values())

    def _file(self, path):
        if path not in self.store.objects:
            raise FileNotFoundError(path)
        data, generation = self.store.objects[path]
        return {"name": path, "type": "file", "size": len(data), "generation": generation}

    def ls(self, path, detail=True, **_):
        return self.store.call("ls", lambda: self._entries(path), [])

    def info(self, path, **_):
        if "/" in path:
            return self.store.call("info", lambda: self._file(path), {})
        if (path == "bucket" and self.store.permission == "all") or self._entries(path):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def cat_file(self, path, start=None, end=None, **_):
        return self.store.call("get", lambda: self._file(path) and self.store.objects[path][0], b"")

    def pipe_file(self, path, value, mode="overwrite", **_):
        def write():
            self.store.before_write(path)
            if mode == "create" and path in self.store.objects:
                raise FileExistsError(path)
            self.store.put(path, value)

        self.store.call("put", write)

    def put_file(self, source, path, **_):
        self.pipe_file(path, Path(source).read_bytes())

    def rm(self, paths, **_):
        """Like s3fs, it says nothing of objects that it may not delete."""
        for path in paths if self.store.may_delete else ():
            self.store.call("delete", lambda path=path: self.store.objects.pop(path, None))

    def rm_file(self, path):
        if not self.store.may_delete:
            raise PermissionError(path)
        self.rm([path])
