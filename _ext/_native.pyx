# cython: language_level=3, auto_pickle=False, autotestdict=False, cdivision=True
# cython: boundscheck=False, wraparound=False, annotation_typing=False
"""The path of a request, from the caller's arrays to Triton and back.

Structs are shared with Triton's threads and have locks. Classes are guarded by the GIL.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.contextvars cimport PyContext_CopyCurrent, PyContext_Enter, PyContext_Exit
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.errno cimport ENOMEM
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdio cimport FILE, fclose, fputc, fputs, snprintf
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset, strcmp, strlen
from posix.dlfcn cimport dlsym
from posix.mman cimport (
    MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, munmap
)
from posix.stdio cimport open_memstream
from posix.stdlib cimport posix_memalign
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close

import asyncio
import collections
import contextvars
import functools
import hashlib
import inspect
import json
import math
import numbers
import operator
import os
import sys
import traceback
from collections.abc import Mapping, MutableMapping

import numpy as np

from asynctriton import devices
from asynctriton.errors import (
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    RequestCancelledError,
    TritonError,
    UnavailableError,
    UnsupportedError,
    error_for,
    shorten,
    suggest,
)
from asynctriton.forms import Chunks, PerHostPolicy, Raw, SequenceStep, top_k
from asynctriton.spec import STRING_KINDS as _STRING_KINDS, datatype_of, dtype_of
from asynctriton.values import to_array

cnp.import_array()

include "system.pxi"      # locks, atomics, clocks and leak counters
include "triton.pxi"      # Triton's function table and errors
include "driver.pxi"      # CUDA's function table and errors
include "pool.pxi"        # memory in size classes
include "signature.pxi"   # what a model takes and gives
include "numbers.pxi"     # short lists that need no check
include "strings.pxi"     # the layout of BYTES tensors
include "payload.pxi"     # values to tensors' bytes, and back
include "forms.pxi"       # inputs in pieces
include "parameters.pxi"  # typed parameters, both ways

# Devices
include "device_pool.pxi" # pinned and GPU blocks, and when they may be reused
include "gpu.pxi"         # each GPU's streams and events, and the pool's limits
include "tensor.pxi"      # an array on a GPU
include "dlpack.pxi"      # tensors to capsules, and back
include "importing.pxi"   # other libraries' arrays to tensors
include "transfers.pxi"   # copies from one device to another
include "sharing.pxi"     # and from one process to another

# The caller's side
include "handoff.pxi"     # a core shared with a quick model
include "mailbox.pxi"     # Triton's threads to the event loop
include "admission.pxi"   # the bound on requests in flight
include "record.pxi"      # a response, copied out of Triton
include "cache.pxi"       # what makes Triton's response cache safe
include "flight.pxi"      # a request, as Triton's callbacks see it
include "response.pxi"    # a response, as the caller sees it
include "awaitable.pxi"   # how a task waits for one
include "route.pxi"       # what it needs to know of its model
include "options.pxi"     # a request's keywords
include "trace.pxi"       # what Triton reports of a traced request
include "placement.pxi"   # a request's inputs and outputs, on their devices
include "call.pxi"        # a request, as the caller sees it
include "stream.pxi"      # a call's responses, one at a time
include "sequences.pxi"   # the open sequences of our stateful models
include "dispatcher.pxi"  # all the calls of one server
include "blocking.pxi"    # a call from a thread with no loop
include "window.pxi"      # the calls of one map

# The model's side
include "job.pxi"         # a request, as a model sees it
include "batch.pxi"       # many jobs to one set of arrays, and back
include "gpu_models.pxi"  # the same, on a GPU
include "model_py.pxi"    # the responses of a model.py
include "batcher.pxi"     # which thread is a model's batcher
include "backend.pxi"     # the entry points that Triton calls
