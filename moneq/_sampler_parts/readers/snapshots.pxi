# Snapshots: one read that serves several sensors, taken at most once in a sample.


cdef enum:
    PAGE_BYTES = 4096
    SCAN_TRIES = 4
    MAX_SCANNED_FILES = 128


@cython.internal
cdef class Snapshot:
    cdef bint is_taken
    cdef bint is_busy
    cdef int error

    cdef int capture(self) noexcept nogil:
        return ENOSYS

    cdef void discard(self) noexcept nogil:
        pass

    cdef int take(self) noexcept nogil:
        if self.is_busy:  # A trial read that was given up has still not returned.
            return EBUSY
        if not self.is_taken:
            self.is_busy = True
            self.error = self.capture()
            self.is_taken, self.is_busy = True, False
        return self.error

    cdef void release(self) noexcept nogil:
        if self.is_taken:
            self.is_taken = False
            self.discard()


@cython.internal
cdef class SnapshotReader(Reader):
    cdef Snapshot snapshot

    cdef void finish(self) noexcept nogil:
        self.snapshot.release()


@cython.final
@cython.internal
cdef class PageReader(FileReader):
    cdef char text[PAGE_BYTES + 1]

    cdef int parse(self, int64_t *raw) noexcept nogil:
        cdef ssize_t size = pread(self.fd, self.text, PAGE_BYTES, 0)
        if size < 0:
            return errno
        self.text[size], raw[0] = 0, size
        return 0 if size else ENODATA


@cython.final
cdef class TableSnapshot(Snapshot):
    """Reads a file that holds many numbers."""

    cdef PageReader page

    def __init__(self, path):
        self.page = PageReader(path)

    cdef int capture(self) noexcept nogil:
        cdef int64_t size
        return self.page.fetch(&size)


@cython.final
cdef class CellReader(SnapshotReader):
    """Reads one field of one line of a table."""

    cdef const char *text
    cdef unsigned line
    cdef uint64_t fields

    def __init__(self, TableSnapshot table not None, line, field):
        self.snapshot, self.text = table, table.page.text
        self.line, self.fields = line, 1 << field

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef const char *text = self.text
        cdef unsigned _line
        cdef int error = self.snapshot.take()
        if error:
            return error
        for _line in range(self.line):
            text = strchr(text, c'\n')
            if text == NULL:
                return ENODATA
            text += 1
        return sum_fields(text, self.fields, raw)


@cython.final
cdef class MarkedLineReader(SnapshotReader):
    """Reads the number after the colon on the line with a star, as in `1: 1700Mhz *`."""

    cdef const char *text

    def __init__(self, TableSnapshot table not None):
        self.snapshot, self.text = table, table.page.text

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int error = self.snapshot.take()
        if error:
            return error
        cdef const char *text = strchr(self.text, c'*')
        if text == NULL:
            return ENODATA
        while text > self.text and text[-1] != c':' and text[-1] != c'\n':
            text -= 1
        if text == self.text or text[-1] != c':':
            return EBADMSG
        cdef char *end
        raw[0] = strtoll(text, &end, 10)
        return 0 if end != text and raw[0] >= 0 else EBADMSG


@cython.final
cdef class WordReader(SnapshotReader):
    """Reads an unsigned integer of a binary table that starts with `head`. All ones is no value."""

    cdef PageReader page
    cdef bytes head_bytes
    cdef const char *head
    cdef size_t head_size, offset, size

    def __init__(
        self, TableSnapshot table not None, bytes head not None, size_t offset, size_t size
    ):
        if size not in (2, 4, 8) or not <size_t>len(head) <= offset <= PAGE_BYTES - size:
            raise ValueError("the word lies outside the table")
        self.snapshot, self.page, self.offset, self.size = table, table.page, offset, size
        self.head_bytes, self.head_size = head, len(head)
        self.head = self.head_bytes

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef unsigned char word[8]
        cdef uint64_t value = 0
        cdef size_t i
        cdef int error = self.snapshot.take()
        if error:
            return error
        if <size_t>self.page.latest < self.offset + self.size:
            return ENODATA
        if memcmp(self.page.text, self.head, self.head_size):
            return EBADMSG
        memcpy(word, self.page.text + self.offset, self.size)
        for i in range(self.size):
            value |= <uint64_t>word[i] << (8 * i)
        raw[0] = <int64_t>value
        return ENODATA if value == ~<uint64_t>0 >> (64 - 8 * self.size) else 0


@cython.final
@cython.internal
cdef class LineHashReader(FileReader):
    """Gives a hash of a file's first line, for a value that is only compared."""

    cdef int parse(self, int64_t *raw) noexcept nogil:
        cdef char line[LINE_BYTES]
        cdef const char *text = line
        cdef uint64_t digest = 0
        cdef int error = read_line(self.fd, line)
        if error:
            return error
        while not ends_line(text[0]):
            if not is_blank(text[0]):
                digest = digest * 1000003 + <unsigned char>text[0]
            text += 1
        raw[0] = <int64_t>digest
        return 0 if digest else ENODATA


@cython.final
@cython.internal
cdef class StampedReader(FileReader):
    """Reads a line of the form `VALUE UNIT`, or `VALUE UNIT MICROSECONDS us`."""

    cdef int error
    cdef int64_t raw

    cdef int parse(self, int64_t *raw) noexcept nogil:
        cdef char line[LINE_BYTES]
        cdef int64_t stamp_us
        cdef int error = read_line(self.fd, line)
        if error:
            return error
        self.context.stamp_ns = 0 if sum_fields(line, 1 << 2, &stamp_us) else stamp_us * 1000
        return sum_fields(line, 1, raw)


cdef LineHashReader open_line_hash(path):
    """Returns None if the file cannot be opened, which costs the check and no sensor."""
    try:
        return LineHashReader(path)
    except OSError:
        return None


cdef inline int64_t read_line_hash(LineHashReader reader) noexcept nogil:
    """Returns the hash, or 0 if it is unknown."""
    cdef int64_t digest = 0
    return 0 if reader is None or reader.fetch(&digest) else digest


@cython.final
cdef class ScanSnapshot(Snapshot):
    """Reads files that a controller rewrites together, so that no two scans are mixed."""

    cdef LineHashReader counter, startup
    cdef list files
    cdef void *members[MAX_SCANNED_FILES]
    cdef size_t member_count
    cdef int64_t scan, epoch

    def __init__(self, counter_path, startup_path):
        self.counter, self.startup = open_line_hash(counter_path), open_line_hash(startup_path)
        self.files = []

    cdef int capture(self) noexcept nogil:
        cdef int64_t before, epoch
        cdef size_t i
        cdef int _try
        self.scan = read_line_hash(self.counter)
        for _try in range(SCAN_TRIES):
            for i in range(self.member_count):
                (<StampedReader>self.members[i]).error = (
                    (<StampedReader>self.members[i]).fetch(&(<StampedReader>self.members[i]).raw)
                )
            epoch = read_line_hash(self.startup)
            before, self.scan = self.scan, read_line_hash(self.counter)
            if self.scan == before:
                self.epoch = epoch
                return 0
        return EAGAIN


@cython.final
cdef class ScanReader(SnapshotReader):
    """Reads one file of a scan."""

    cdef StampedReader file

    def __init__(self, ScanSnapshot scan not None, path):
        if scan.member_count == MAX_SCANNED_FILES:
            raise ValueError(f"a scan can have {MAX_SCANNED_FILES} files")
        self.snapshot, self.file = scan, StampedReader(path)
        scan.files.append(self.file)
        scan.members[scan.member_count] = <void *>self.file
        scan.member_count += 1

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int error = self.snapshot.take()
        self.context.scan = (<ScanSnapshot>self.snapshot).scan
        self.context.epoch = (<ScanSnapshot>self.snapshot).epoch
        self.context.stamp_ns = self.file.context.stamp_ns
        raw[0] = self.file.raw
        return error if error else self.file.error
