"""Clients that speak the protocols by hand, and policies to point them at."""

import io
import threading
from contextlib import contextmanager
from functools import cache

import msgpack
import numpy as np
from PIL import Image
from small import labelled_episodes, labelled_recording, make_rig, observation_at
from websockets.sync.client import connect

from dejavla.methods import BASELINE, METHODS

# Each method alone, and all of them together.
EVERY_METHOD = [BASELINE, *METHODS, ",".join(METHODS)]
EPISODE = labelled_recording(7, (14, 14, 12))


@cache
def policy_with(method):
    return make_rig(labelled_episodes(), method=method).policy


def at(step, episode=EPISODE, /, **more):
    return observation_at(episode, step, **more)


def eventually(condition):
    return any(condition() or threading.Event().wait(0.01) for _ in range(3000))


def _openpi_array(value):
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _text_array(value):
    return {"__ndarray__": True, "data": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}


def openpi_frame(message):
    return msgpack.packb(message, default=_openpi_array)


def vla_eval_frame(kind, payload, seq=1):
    return msgpack.packb(
        {"type": kind, "payload": payload, "seq": seq, "timestamp": 0.0}, default=_text_array
    )


def encoded(picture, kind="png"):
    file = io.BytesIO()
    Image.fromarray(picture).save(file, kind)
    return {"__image__": True, "format": kind, "data": file.getvalue(), "shape": picture.shape}


def read_frame(frame):
    """A reply's map. An error of either protocol is raised as a RuntimeError."""

    def array(fields):
        named = {key.decode() if isinstance(key, bytes) else key: value for key, value in fields.items()}
        if "__ndarray__" not in named:
            return fields
        return np.frombuffer(named["data"], named["dtype"]).reshape(named["shape"])

    if isinstance(frame, str):
        raise RuntimeError(frame)
    reply = msgpack.unpackb(frame, object_hook=array)
    if reply.get("type") == "error":
        raise RuntimeError(reply["payload"]["error"])
    return reply


class Wire:
    def __init__(self, connection):
        self.connection, self.seq = connection, 0

    def receive(self):
        return read_frame(self.connection.recv(30))

    def infer(self, message):
        self.connection.send(openpi_frame(message))
        return self.receive()

    def tell(self, kind, payload):
        self.seq += 1
        self.connection.send(vla_eval_frame(kind, payload, self.seq))

    def ask(self, kind, payload):
        self.tell(kind, payload)
        reply = self.receive()
        assert reply["seq"] == self.seq
        return reply["payload"]

    def act(self, observation, instruction=EPISODE.instruction, **more):
        payload = {"images": observation["images"], "states": observation["state"]}
        return self.ask("observation", payload | {"task_description": instruction, **more})["actions"]


@contextmanager
def wire(url, **options):
    with connect(url, proxy=None, compression=None, max_size=None, **options) as connection:
        yield Wire(connection)


@contextmanager
def openpi(server):
    with wire(server.url) as client:
        client.metadata = client.receive()
        yield client


def vla_eval(server, query=""):
    return wire(f"{server.url}/vla-eval{query}")
