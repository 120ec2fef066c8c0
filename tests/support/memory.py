"""A machine with little memory."""

from mtl_stream import memory


def leave_free(monkeypatch, n_bytes):
    monkeypatch.setattr(memory, "free_memory", lambda: n_bytes)
    monkeypatch.setattr(memory, "_SLIGHT", 0)
