"""The thread pool: native threads that share out the tasks of each call in a table.

Each thread starts on a range of tasks of its own, so that it meets the same data on every step, and then
takes what is left of the others'. The caller works too, and waits only for tasks that have been taken: a
worker that is asleep, or has lost its core to another process, holds nothing up.
"""

import ctypes
import functools
import logging
import string
import time

import numpy as np

from ..binary import POOL_RUN, POOL_SERVE, SCRATCH_BYTES

log = logging.getLogger("gradkiln")

_LINE = 128
# The shared state has one cache line for each of these, then one for each thread's range.
_FIELDS = ("epoch", "pending", "call", "teams", "sleepers", "mutex", "condition", "ranges")
LAYOUT = {"line": _LINE} | {name: n * _LINE for n, name in enumerate(_FIELDS)}

_PAUSES = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.hint(i32 1)"}

# The clock of `time.perf_counter`, on macOS and on Linux. Windows has neither, and only imports this file.
_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", getattr(time, "CLOCK_MONOTONIC", 0))

# TIR has no atomic operations on the CPU, so this part is LLVM's own IR.
_SOURCE = """
%Call = type { ptr, ptr, i64 }    ; kernel, operands, tasks
%Worker = type { ptr, i64, ptr }  ; state, number, scratch

declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

; One turn of a busy wait. After `patience` turns it offers the core to others now and then.
define internal void @idle(i64 %turn, i64 %patience) nounwind {
  call void $pause
  %phase = and i64 %turn, 63
  %due = icmp eq i64 %phase, 0
  %late = icmp ugt i64 %turn, %patience
  %yield = and i1 %due, %late
  br i1 %yield, label %offer, label %done
offer:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

; Takes a task from a range, whose word holds its end above its next task. -1 if there is none.
define internal i32 @take(ptr %range) nounwind {
  %seen = load atomic i64, ptr %range monotonic, align 8
  %seen.next = trunc i64 %seen to i32
  %seen.high = lshr i64 %seen, 32
  %seen.end = trunc i64 %seen.high to i32
  %any = icmp ult i32 %seen.next, %seen.end
  br i1 %any, label %try, label %none
try:
  %word = atomicrmw add ptr %range, i64 1 acq_rel
  %next = trunc i64 %word to i32
  %high = lshr i64 %word, 32
  %end = trunc i64 %high to i32
  %won = icmp ult i32 %next, %end
  %task = select i1 %won, i32 %next, i32 -1
  ret i32 %task
none:
  ret i32 -1
}

define internal void @perform(ptr %call, i32 %task, ptr %scratch) nounwind {
  %kernel = load ptr, ptr %call
  %operands.at = getelementptr %Call, ptr %call, i32 0, i32 1
  %operands = load ptr, ptr %operands.at
  call void %kernel(ptr %operands, i32 %task, ptr %scratch)
  ret void
}

; Runs tasks until none is left. The call is read after a task is won, when it can no longer change.
define internal void @work(ptr %state, i64 %me, ptr %scratch) nounwind {
entry:
  %teams.at = getelementptr i8, ptr %state, i64 $teams
  %call.at = getelementptr i8, ptr %state, i64 $call
  %pending = getelementptr i8, ptr %state, i64 $pending
  %ranges = getelementptr i8, ptr %state, i64 $ranges
  %teams = load atomic i64, ptr %teams.at monotonic, align 8
  %wanted = icmp ult i64 %me, %teams
  br i1 %wanted, label %visit, label %done
visit:
  %step = phi i64 [ 0, %entry ], [ %step, %run ], [ %step.next, %empty ]
  %around = add i64 %me, %step
  %team = urem i64 %around, %teams
  %range = getelementptr [$line x i8], ptr %ranges, i64 %team
  %task = call i32 @take(ptr %range)
  %won = icmp sge i32 %task, 0
  br i1 %won, label %run, label %empty
run:
  %call = load ptr, ptr %call.at
  call void @perform(ptr %call, i32 %task, ptr %scratch)
  atomicrmw sub ptr %pending, i64 1 release
  br label %visit
empty:
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, %teams
  br i1 %more, label %visit, label %done
done:
  ret void
}

; A worker's life: wait for a new epoch, busily for about a millisecond and then asleep, and work.
define ptr @$serve(ptr %worker) nounwind {
entry:
  %state = load ptr, ptr %worker
  %me.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %me = load i64, ptr %me.at
  %scratch.at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %scratch = load ptr, ptr %scratch.at
  %epoch = getelementptr i8, ptr %state, i64 $epoch
  %sleepers = getelementptr i8, ptr %state, i64 $sleepers
  %mutex = getelementptr i8, ptr %state, i64 $mutex
  %condition = getelementptr i8, ptr %state, i64 $condition
  br label %look
look:
  %seen = phi i64 [ 0, %entry ], [ %now, %help ], [ %seen, %spin ], [ %seen, %wake ]
  %turn = phi i64 [ 0, %entry ], [ 0, %help ], [ %turn.next, %spin ], [ 0, %wake ]
  %now = load atomic i64, ptr %epoch acquire, align 8
  %new = icmp ne i64 %now, %seen
  br i1 %new, label %help, label %spin
help:
  call void @work(ptr %state, i64 %me, ptr %scratch)
  br label %look
spin:
  call void @idle(i64 %turn, i64 1024)
  %turn.next = add i64 %turn, 1
  %tired = icmp ugt i64 %turn, 32768
  br i1 %tired, label %rest, label %look
rest:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 1, ptr %sleepers seq_cst, align 8
  %last = load atomic i64, ptr %epoch seq_cst, align 8
  %quiet = icmp eq i64 %last, %seen
  br i1 %quiet, label %sleep, label %wake
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %wake
wake:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %look
}

; Runs one call on `teams` threads, of which this is the first.
define internal void @share(ptr %state, ptr %call, i64 %tasks, i64 %teams, ptr %scratch) nounwind {
entry:
  %epoch = getelementptr i8, ptr %state, i64 $epoch
  %pending = getelementptr i8, ptr %state, i64 $pending
  %call.at = getelementptr i8, ptr %state, i64 $call
  %teams.at = getelementptr i8, ptr %state, i64 $teams
  %sleepers = getelementptr i8, ptr %state, i64 $sleepers
  %mutex = getelementptr i8, ptr %state, i64 $mutex
  %condition = getelementptr i8, ptr %state, i64 $condition
  %ranges = getelementptr i8, ptr %state, i64 $ranges
  store ptr %call, ptr %call.at
  store atomic i64 %tasks, ptr %pending monotonic, align 8
  store atomic i64 %teams, ptr %teams.at monotonic, align 8
  br label %deal
deal:
  %team = phi i64 [ 0, %entry ], [ %team.next, %deal ]
  %start = phi i64 [ 0, %entry ], [ %end, %deal ]
  %team.next = add i64 %team, 1
  %scaled = mul i64 %team.next, %tasks
  %end = udiv i64 %scaled, %teams
  %high = shl i64 %end, 32
  %word = or i64 %high, %start
  %range = getelementptr [$line x i8], ptr %ranges, i64 %team
  store atomic i64 %word, ptr %range release, align 8
  %more = icmp ult i64 %team.next, %teams
  br i1 %more, label %deal, label %announce
announce:
  atomicrmw add ptr %epoch, i64 1 seq_cst
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %any = icmp ne i64 %asleep, 0
  br i1 %any, label %rouse, label %help
rouse:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 0, ptr %sleepers seq_cst, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %help
help:
  call void @work(ptr %state, i64 0, ptr %scratch)
  br label %look
look:
  %turn = phi i64 [ 0, %help ], [ %turn.next, %spin ]
  %left = load atomic i64, ptr %pending acquire, align 8
  %busy = icmp ne i64 %left, 0
  br i1 %busy, label %spin, label %done
spin:
  call void @idle(i64 %turn, i64 8192)
  %turn.next = add i64 %turn, 1
  br label %look
done:
  ret void
}

; Runs a table of calls, which ends with one of no tasks. `stamps` is null, or gets the time at each row.
define void @$run(ptr %state, i64 %threads, ptr %scratch, ptr %table, ptr %stamps) nounwind {
entry:
  %timed = icmp ne ptr %stamps, null
  br label %next
next:
  %call = phi ptr [ %table, %entry ], [ %following, %alone ], [ %following, %together ]
  %now = phi ptr [ %stamps, %entry ], [ %later, %alone ], [ %later, %together ]
  br i1 %timed, label %stamp, label %look
stamp:
  call i32 @clock_gettime(i32 $clock, ptr %now)
  br label %look
look:
  %later = getelementptr [2 x i64], ptr %now, i64 1
  %following = getelementptr %Call, ptr %call, i64 1
  %tasks.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %teams = call i64 @llvm.umin.i64(i64 %tasks, i64 %threads)
  switch i64 %teams, label %together [ i64 0, label %done  i64 1, label %alone ]
alone:
  %task = phi i64 [ 0, %look ], [ %task.next, %alone ]
  %narrow = trunc i64 %task to i32
  call void @perform(ptr %call, i32 %narrow, ptr %scratch)
  %task.next = add i64 %task, 1
  %more = icmp ult i64 %task.next, %tasks
  br i1 %more, label %alone, label %next
together:
  call void @share(ptr %state, ptr %call, i64 %tasks, i64 %teams, ptr %scratch)
  br label %next
done:
  ret void
}
"""


def source(machine: str) -> str:
    """The pool's code. Every binary carries it, since a process that only runs plans has no compiler."""
    words = {**LAYOUT, "pause": _PAUSES[machine], "run": POOL_RUN, "serve": POOL_SERVE}
    return string.Template(_SOURCE).substitute(words, clock=_CLOCK)


def aligned_zeros(nbytes: int) -> np.ndarray:
    whole = np.zeros(nbytes + _LINE, "uint8")
    return whole[-whole.ctypes.data % _LINE :][:nbytes]


class Pool:
    """`run` and `serve` are the addresses of the pool's code. One thread at a time may use it."""

    def __init__(self, threads: int, run: int, serve: int) -> None:
        pointer = ctypes.c_void_p
        memory = aligned_zeros(threads * SCRATCH_BYTES + LAYOUT["ranges"] + threads * _LINE)
        scratch = memory.ctypes.data
        state = scratch + threads * SCRATCH_BYTES
        workers = np.array([(state, n, scratch + n * SCRATCH_BYTES) for n in range(threads)], "int64")
        # The workers outlive the interpreter, so what they read must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((memory, workers)))
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(pointer(state + LAYOUT["mutex"]), None)
        libc.pthread_cond_init(pointer(state + LAYOUT["condition"]), None)
        for n in range(1, threads):
            if libc.pthread_create(
                ctypes.byref(pointer()), None, pointer(serve), pointer(workers[n].ctypes.data)
            ):
                log.warning("the system allowed only %d of %d CPU threads", n, threads)
                threads = n
                break
        function = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64, pointer, pointer, pointer)(run)
        self.run = functools.partial(function, state, threads, scratch)
