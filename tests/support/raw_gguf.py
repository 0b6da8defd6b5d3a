"""GGUF files laid out by hand, with nothing checked: for what gguf-py's writer refuses or cannot write."""

import struct
from dataclasses import dataclass, field

import gguf

UINT32, INT32, STRING, ARRAY = 4, 5, 8, 9


def text(value):
    data = value.encode()
    return struct.pack("<Q", len(data)) + data


def string(value):
    return struct.pack("<I", STRING) + text(value)


def uint32(value):
    return struct.pack("<II", UINT32, value)


def int32s(*values):
    return struct.pack(f"<IIQ{len(values)}i", ARRAY, INT32, len(values), *values)


@dataclass
class Entry:
    name: str
    shape: tuple  # in torch's order
    type_id: int
    data: bytes
    shift: int = 0  # added to the offset that the header gives


@dataclass
class RawGguf:
    tensors: list
    metadata: dict = field(default_factory=dict)  # key -> its type and value, encoded
    version: int = 3
    alignment: int = 32  # of the layout; the key is up to the caller

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        tensors = [
            Entry(t.name, tuple(map(int, t.shape[::-1])), int(t.tensor_type), t.data.tobytes()) for t in reader.tensors
        ]
        fields = {key: value for key, value in reader.fields.items() if not key.startswith("GGUF.")}
        return cls(tensors, {key: b"".join(p.tobytes() for p in value.parts[2:]) for key, value in fields.items()})

    def __getitem__(self, name):
        return next(entry for entry in self.tensors if entry.name == name)

    def __bytes__(self):
        head = b"GGUF" + struct.pack("<IQQ", self.version, len(self.tensors), len(self.metadata))
        head += b"".join(text(key) + value for key, value in self.metadata.items())
        body = bytearray()
        for entry in self.tensors:
            rank = len(entry.shape)
            head += text(entry.name)
            head += struct.pack(f"<I{rank}QIQ", rank, *entry.shape[::-1], entry.type_id, len(body) + entry.shift)
            body += entry.data + bytes(-len(entry.data) % self.alignment)
        return head + bytes(-len(head) % self.alignment) + body

    def write(self, path):
        path.write_bytes(bytes(self))
        return path
