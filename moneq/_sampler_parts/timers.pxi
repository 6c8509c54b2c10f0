# Threads, and SIGALRM timers that each signal one thread alone.

from libc.stdint cimport int64_t, uint64_t
from posix.signal cimport sigset_t


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t thread, void **result)
    int pthread_kill(pthread_t thread, int signal)
    int pthread_sigmask(int how, const sigset_t *signals, sigset_t *before)


cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t *semaphore, int shared, unsigned value)
    int sem_post(sem_t *semaphore)
    int sem_trywait(sem_t *semaphore)


# Cython's own declarations lack the Linux fields of these structs.
cdef extern from * nogil:
    """
    #include <signal.h>
    #include <sys/syscall.h>
    #include <time.h>
    #include <unistd.h>
    #ifndef sigev_notify_thread_id
    #define sigev_notify_thread_id _sigev_un._tid
    #endif

    static int start_alarm(timer_t *timer, int64_t interval_ns)
    {
        struct timespec period = {interval_ns / 1000000000, interval_ns % 1000000000};
        struct itimerspec schedule = {period, period};
        struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGALRM};
        event.sigev_notify_thread_id = (pid_t)syscall(SYS_gettid);
        if (timer_create(CLOCK_MONOTONIC, &event, timer) != 0)
            return errno;
        return timer_settime(*timer, 0, &schedule, NULL) != 0 ? errno : 0;
    }

    static inline int await_signal(const sigset_t *signals, uint64_t *missed_ticks)
    {
        siginfo_t info;
        while (sigwaitinfo(signals, &info) < 0)
            continue;
        *missed_ticks += info.si_code == SI_TIMER ? (uint64_t)info.si_overrun : 0;
        return info.si_signo;
    }
    """
    ctypedef void *alarm_t "timer_t"
    int start_alarm(alarm_t *timer, int64_t interval_ns)
    int await_signal(const sigset_t *signals, uint64_t *missed_ticks)
    int timer_delete(alarm_t timer)
