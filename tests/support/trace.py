"""Reads a trace, checking it against the Trace Event Format as it goes."""

import json
from collections import defaultdict


def read_trace(path):
    """The document, and its slices in order of start, each with its `end` and its `track`'s name."""
    document = json.loads(path.read_bytes().decode("ascii"), parse_constant=lambda word: 1 / 0)
    assert next(iter(document)) == "traceEvents"
    processes, threads, tracks = {}, {}, defaultdict(list)
    for event in document["traceEvents"]:
        assert isinstance(event["name"], str) and type(event["pid"]) is type(event["tid"]) is int
        if event["ph"] == "M":
            names = {"process_name": processes, "thread_name": threads}[event["name"]]
            names[event["pid" if names is processes else "tid"]] = event["args"]["name"]
        elif event["ph"] == "i":
            assert event["s"] in "gpt" and event["ts"] >= 0
        else:
            assert event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0
            tracks[event["pid"], event["tid"]].append(event)
    for (pid, tid), slices in tracks.items():
        assert pid in processes
        # On one track, slices must nest or be apart. A reader may round each time down to nanoseconds.
        open_until = []
        for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
            start = int(event["ts"] * 1000)
            end = start + int(event["dur"] * 1000)
            while open_until and open_until[-1] <= start:
                open_until.pop()
            assert not open_until or (event["cat"] != "kernel" and end <= open_until[-1]), event
            open_until.append(end)
            event.update(track=threads[tid], end=event["ts"] + event["dur"])
    return document, sorted((event for slices in tracks.values() for event in slices), key=lambda e: e["ts"])


def of_kind(slices, category):
    return [event for event in slices if event["cat"] == category]
