/* Runs a program's kernels in order, each in parts that threads claim.
 *
 * There is no barrier that all threads must reach: the caller takes any part that its worker has not begun. So a busy
 * machine costs only the cores that it takes. A part's result does not depend on who runs it. */
#include <stdatomic.h>

#include "vector.h"

#ifdef _WIN32
__declspec(dllimport) int __stdcall SwitchToThread(void);
#define sched_yield SwitchToThread
#else
#include <sched.h>
#endif

#if defined(__SSE2__)
#define PAUSE() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define PAUSE() __asm__ volatile("isb")
#else
#define PAUSE()
#endif

/* Denormals cost a hundred cycles each on some CPUs, and decaying moments are full of them. */
#if defined(__SSE__)
#include <xmmintrin.h>
INLINE unsigned flush_denormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040);
    return before;
}
INLINE void restore_denormals(unsigned before) { _mm_setcsr(before); }
#else
INLINE unsigned flush_denormals(void) { return 0; }
INLINE void restore_denormals(unsigned before) { (void)before; }
#endif

/* A pause takes 10 to 50 ns. A worker stays awake for about a millisecond, which spans the Python between two steps. */
enum { PAUSES = 32, CALLER_ROUNDS = 256, WORKER_ROUNDS = 1024, PART_BITS = 16 };

typedef struct { void (*run)(const void *, int, int); void *arguments; int64_t parts; } job;
typedef struct { const job *jobs; int64_t count; } sequence;

/* Python's own threads and semaphores, which need no interpreter lock and exist on every system. */
typedef struct {
    unsigned long (*start)(void (*)(void *), void *);
    void *(*new_lock)(void);
    int (*acquire)(void *, int);
    void (*release)(void *);
} python_threads;

/* Seat 0 is the caller's. */
typedef struct {
    _Alignas(128) _Atomic uint64_t claimed;
    _Alignas(128) atomic_int asleep;
    void *bell;
} seat;

static python_threads python;
static seat seats[MOST_THREADS];
static struct {
    /* The job's number, above its count of parts. */
    _Alignas(128) _Atomic uint64_t ticket;
    const job *current;
    _Alignas(128) atomic_int left;
} pool;

static void wake(int64_t number) {
    if (seats[number].asleep && atomic_exchange(&seats[number].asleep, 0)) python.release(seats[number].bell);
}

/* The condition is read after the flag is up, so no call of `wake` is missed. A plain store would do on Arm itself,
 * but qemu lets the read overtake it. */
#define SLEEP_UNLESS(number, condition) \
    do { \
        atomic_exchange(&seats[number].asleep, 1); \
        if (!((condition) && atomic_exchange(&seats[number].asleep, 0))) python.acquire(seats[number].bell, 1); \
    } while (0)

static void wake_children(int64_t number, int64_t parts) {
    for (int64_t child = 2 * number + 1; child < least(2 * number + 3, parts); child++) wake(child);
}

static void try_part(int64_t part, uint64_t ticket) {
    uint64_t last = seats[part].claimed;
    if (last >= ticket || !atomic_compare_exchange_strong(&seats[part].claimed, &last, ticket)) return;
    /* The job cannot end without this part, so it is still the current one. */
    const job *current = pool.current;
    current->run(current->arguments, (int)part, (int)current->parts);
    if (--pool.left == 0) wake(0);
}

static void work(void *own) {
    int64_t number = (seat *)own - seats;
    flush_denormals();
    for (uint64_t seen = 0, idle = 0;; idle++) {
        for (int i = 0; i < PAUSES && pool.ticket == seen; i++) PAUSE();
        uint64_t ticket = pool.ticket;
        int64_t parts = ticket & ((1 << PART_BITS) - 1);
        int is_needed = ticket != seen && number < parts;
        seen = ticket;
        if (is_needed) {
            wake_children(number, parts);
            try_part(number, ticket);
            idle = 0;
        } else if (idle >= WORKER_ROUNDS) {
            SLEEP_UNLESS(number, pool.ticket != seen);
        } else if (idle % 8 == 7) {
            /* The caller may be waiting for this very core. */
            sched_yield();
        }
    }
}

/* Fills the seats from `first` on. A forked child starts again from 0. A thread that fails to start is not missed. */
EXPORT void ggnet_start_threads(const python_threads *functions, int first, int end) {
    if (!first) {
        python = *functions;
        memset(seats, 0, sizeof seats);
        /* With the parent's last ticket, a new worker would run a job that is over. */
        pool.ticket = 0;
    }
    for (int number = first; number < end && (seats[number].bell = python.new_lock()); number++) {
        python.acquire(seats[number].bell, 1);
        if (number) python.start(work, &seats[number]);
    }
}

static void share_out(const job *next) {
    uint64_t ticket = ((pool.ticket >> PART_BITS) + 1) << PART_BITS | (uint64_t)next->parts;
    pool.current = next;
    atomic_store_explicit(&pool.left, (int)next->parts - 1, memory_order_relaxed);
    pool.ticket = ticket;
    wake_children(0, next->parts);
    next->run(next->arguments, 0, (int)next->parts);
    for (int64_t round = 0; pool.left; round++) {
        for (int i = 0; i < PAUSES && pool.left; i++) PAUSE();
        if (round == 1) for (int64_t part = next->parts - 1; part && pool.left; part--) try_part(part, ticket);
        if (round > CALLER_ROUNDS && seats[0].bell) SLEEP_UNLESS(0, !pool.left);
    }
}

EXPORT int ggnet_run(const sequence *program) {
    unsigned before = flush_denormals();
    for (const job *next = program->jobs; next < program->jobs + program->count; next++) {
        if (next->parts == 1) next->run(next->arguments, 0, 1);
        else share_out(next);
    }
    restore_denormals(before);
    return 0;
}

EXPORT void ggnet_burst(const burst_args *k) {
    FOR(step, k->steps) {
        memcpy(k->given, k->batches + step * k->given_size, 4 * k->given_size);
        ggnet_run(k->first);
        if (!(k->report[0] < k->limits[step] && isfinite(k->report[1])) || (k->alarm && *k->alarm)) return;
        memcpy(k->reports + step * k->report_size, k->report, 4 * k->report_size);
        ggnet_run((const sequence *)k->seconds[step]);
        *k->done = step + 1;
    }
}

/* For each part, a backend of one thread and its plan. On the CPU a planned graph cannot fail. */
EXPORT void ggnet_stock(const stock_args *k, int part, int parts) {
    (void)parts;
    ((int (*)(int64_t, int64_t))k->compute)(k->plans[2 * part], k->plans[2 * part + 1]);
}
