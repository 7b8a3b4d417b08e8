"""How native code is called. It is plain C, and holds no address of any process: all that it needs is in its frame.

struct frame {
    char *arena;          // for values between steps
    char *scratch;        // each thread's own memory lies `stride` bytes after the last one's
    int64_t stride;
    char *shared;         // memory that all the tasks of one step see
    // The table of services.
    void (*parallel)(void *pool, task *, void *arguments, int64_t start, int64_t stop, char *scratch, int64_t stride,
                     int64_t workers);                 // at most so many threads take part
    void *pool;
    int (*poll)(struct frame *);                       // not 0 asks the program to stop, as Ctrl-C does
    int (*host_step)(struct frame *, int64_t number);  // runs a step that has no code; not 0 if that failed
    int64_t work;         // counts towards the next poll
    void *slots[];        // the arguments, the results, the constants, and what the host feeds
};
int main(struct frame *);                              // not 0 if a service stopped it
typedef void task(void *arguments, int64_t start, int64_t stop, char *scratch);
"""

from __future__ import annotations

WORD = 8  # bytes of each field
ARENA, SCRATCH, STRIDE, SHARED, PARALLEL, POOL, POLL, HOST_STEP, WORK, SLOTS = range(10)

ENTRY = "main"
# In a library, every symbol is hidden and gets the library's prefix. One with this mark is C's: it only loses the mark.
PUBLIC = "C$"
TASK = {"arguments": "ptr", "start": "i64", "stop": "i64", "scratch": "ptr"}
