"""One seeded hostile stream, fed through the frame codec and an Exchange."""

import json
import random

import nbformat

from kernelpool import Limits, Result
from kernelpool.kernel.exchange import Exchange, max_body
from kernelpool.kernel_image.guest import frames

_LIMITS = Limits(output=1000, rich_output=10_000)
_TYPES = ["execute_result", "display_data", "update_display_data", "error", "clear_output", "x"]
_MIMES = ["text/plain", "text/html", "image/png", "image/svg+xml", "application/json", "a/b+json"]
_PATHS = ["a", "a/b", "../x", "/x", "", ".", "a//b", "\0", "\udc80", "\ud800", "p" * 2000]
_SCALARS = [None, True, 0, -1, 2**70, 0.5, float("nan"), "page", "QUJD", "\x1b[1m\r", *_PATHS]
_WORDS = ["data", "text", "name", "rows", "status", "type", "output_type", "\ud83d", *_MIMES]


def _junk(rng, depth=0):
    shape = rng.randrange(4 if depth < 3 else 2)
    if shape < 2:
        return rng.choice(_SCALARS)
    items = [_junk(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if shape == 2 else {rng.choice(_WORDS): item for item in items}


def _nearly(rng, fields):
    """Mostly the right shape, since pure noise would never get past the first check."""
    kept = {name: value for name, value in fields.items() if rng.random() < 0.95}
    return {name: value if rng.random() < 0.9 else _junk(rng) for name, value in kept.items()}


def _frame(rng):
    kind = rng.choice([frames.STDOUT, frames.STDERR, frames.CHANGES, *[frames.MESSAGE] * 5])
    if kind == frames.CHANGES:
        rows = [[rng.choice(_PATHS + ["ok"] * 20), rng.choice([1, 1, 1, _junk(rng)])]]
        return frames.encode(kind, body=frames.dump(_nearly(rng, {"rows": rows})))
    if kind != frames.MESSAGE:
        return frames.encode(kind, body=rng.randbytes(rng.randrange(20)))
    meta = _nearly(rng, {"metadata": {}, "buffers": []}) | {"type": rng.choice(_TYPES)}
    return frames.encode(kind, 0, meta, frames.dump(_content(rng)))


def _content(rng):
    data = {mime: _junk(rng) for mime in rng.sample(_MIMES, 2)}
    fields = {"data": data, "metadata": {}, "execution_count": 1, "wait": rng.random() < 0.5}
    fields |= {"transient": _nearly(rng, {"display_id": "d"}), "status": "error"}
    fields |= {"ename": "E", "evalue": "v", "traceback": ["t", _junk(rng)]}
    return _nearly(rng, fields | {"payload": [_nearly(rng, {"source": "page", "data": data})]})


def _stream(rng):
    ending = _nearly(rng, {"cut": 1, "dropped": 1, "interrupted": True})
    parts = [_frame(rng) for _ in range(rng.randrange(6))]
    done = frames.encode(frames.DONE, 1, ending, frames.dump(_content(rng)))
    data = bytearray(b"".join([*parts, done]))
    for _ in range(rng.choice([0, 0, 1, 4])):
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def _decode(data, size):
    decoder = frames.Decoder(max_body(_LIMITS))
    return [f for at in range(0, len(data), size) for f in decoder.feed(data[at : at + size])]


def fuzz_once(seed):
    """Gives "refused" or "read". Any exception from here is a fault."""
    rng, seen = random.Random(seed), []
    data = _stream(rng)
    exchange = Exchange(_LIMITS, seen.append, lambda message: None)
    try:
        received = _decode(data, rng.choice([1, 13, 100]))
        assert repr(received) == repr(_decode(data, len(data)))
        for frame in received:
            exchange.feed(frame)
    except frames.FrameError:
        return "refused"

    transcript = exchange.transcript
    result = Result(
        status="ok",
        exit_code=0,
        stdout=transcript.printed("stdout"),
        value=transcript.value,
        error=transcript.error(),
        images=transcript.images(),
        outputs=transcript.outputs(),
        files=exchange.files,
    )
    json.dumps([result.to_dict(), seen], allow_nan=False, ensure_ascii=False).encode()
    assert b"\x1b" not in result.to_text().encode()
    assert result.value is None or isinstance(result.value, str)
    for file in result.files:
        assert not {"", ".", ".."} & set(file.path.split("/"))
    for output in result.outputs:
        nbformat.validate(output, ref=output["output_type"], version=4, version_minor=5)
    return "read"
