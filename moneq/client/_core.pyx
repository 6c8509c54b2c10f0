# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""Python's way into the C core. A tag here costs a call and a hash, nothing more."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint32_t
from posix.types cimport pid_t

import os


cdef extern from "Python.h":
    const char *PyUnicode_AsUTF8AndSize(object text, Py_ssize_t *size)
    void PyErr_Clear()


cdef extern from "clocks.h":
    enum:
        MONEQ_MAX_REGIONS


cdef extern from "core.h" nogil:
    int moneq_attach(const char *path, uint32_t index)
    void moneq_finish()
    void moneq_detach()
    int moneq_start(const char *name, size_t length)
    int moneq_end(const char *name, size_t length)
    int moneq_read(double *energy_j, double *power_w)
    long moneq_node_card()
    int moneq_spawn(char **argv, int control_fd, int log_fd, pid_t *pid)


ctypedef int (*edge_t)(const char *, size_t) noexcept nogil


cdef int refuse_name(object name) except -1:
    raise TypeError(
        f"a region's name must be a str, not {type(name).__name__}, as in moneq.tag(\"solve\")"
    )


cdef inline int mark(edge_t edge, object name) except -1:
    cdef Py_ssize_t length = 0
    cdef bytes escaped
    if not isinstance(name, str):
        refuse_name(name)
    cdef const char *text = PyUnicode_AsUTF8AndSize(name, &length)
    if text == NULL:  # A lone surrogate, as in an undecodable file name.
        PyErr_Clear()
        escaped = name.encode("utf-8", "backslashreplace")
        text, length = escaped, len(escaped)
    edge(text, length)
    return 0


def start_tag(name):
    """Open the region `name`. Does nothing outside a run."""
    mark(moneq_start, name)


def end_tag(name):
    """Close the latest open call of the region `name`. Does nothing outside a run."""
    mark(moneq_end, name)


cdef dict regions = {}


def tag(name, *, sync=None):
    """The region `name`, as a `with` block or as a decorator.

    `sync` waits for the GPU at both edges. It is a function, or True for CuPy or PyTorch.
    """
    if not isinstance(name, str):
        refuse_name(name)
    if sync is not None and sync is not False:
        from moneq.client.synced import SyncedRegion
        return SyncedRegion(name, sync)
    region = regions.get(name)
    if region is None:
        region = Region(name)
        if len(regions) < MONEQ_MAX_REGIONS:
            regions[name] = region
    return region


@cython.final
@cython.internal
cdef class Edges:
    cdef object name

    def enter(self):
        mark(moneq_start, self.name)

    def exit(self, kind, error, traceback, /):
        mark(moneq_end, self.name)


@cython.final
@cython.internal
cdef class BoundOnce:
    """A method of Region. `with` would otherwise allocate two bound methods on every pass."""

    cdef bint is_exit

    def __init__(self, is_exit):
        self.is_exit = is_exit

    def __get__(self, region, owner):
        if region is None:
            return self
        return (<Region?>region).exit if self.is_exit else (<Region?>region).enter

    def __call__(self, region, *arguments):  # As ExitStack calls it, through the class.
        return self.__get__(region, Region)(*arguments)


@cython.final
cdef class Region:
    cdef object name, enter, exit

    __enter__ = BoundOnce(is_exit=False)
    __exit__ = BoundOnce(is_exit=True)

    def __cinit__(self, name):
        cdef Edges edges = Edges()
        self.name = edges.name = name
        self.enter, self.exit = edges.enter, edges.exit

    def __call__(self, function):
        from moneq.client.decorator import decorate
        return decorate(self, function)

    def __reduce__(self):
        return tag, (self.name,)


def attach(path, uint32_t index):
    cdef int error = moneq_attach(os.fsencode(path), index)
    if error:
        raise OSError(error, os.strerror(error), path)


def finish():
    moneq_finish()


def detach():
    moneq_detach()


def read():
    cdef double energy_j = 0, power_w = 0
    if moneq_read(&energy_j, &power_w):
        return power_w, energy_j
    return None


def node_card():
    cdef long card = moneq_node_card()
    return None if card < 0 else card


def spawn(command, int control_fd, int log_fd):
    cdef list words = [os.fsencode(word) for word in command]
    cdef char **argv = <char **>PyMem_Malloc((len(words) + 1) * sizeof(char *))
    cdef pid_t pid = 0
    if argv == NULL:
        raise MemoryError
    for position, word in enumerate(words):
        argv[position] = word
    argv[len(words)] = NULL
    # The GIL stays held, so that no thread changes the environment meanwhile.
    cdef int error = moneq_spawn(argv, control_fd, log_fd, &pid)
    PyMem_Free(argv)
    if error:
        raise OSError(error, os.strerror(error), command[0])
    return pid
