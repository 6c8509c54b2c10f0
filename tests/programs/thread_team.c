/* Four threads, of OpenMP or else of pthreads, that are in `work` and `inner` during 100 J. */
#include <pthread.h>

#include <moneq.h>

#include "planted.h"

enum { THREADS = 4 };

static pthread_barrier_t all;

static void *work(void *unused)
{
    MonEQ_StartPowerTag("work");
    pthread_barrier_wait(&all); /* On a shared stack, the calls would now nest in one another. */
    MonEQ_StartPowerTag("inner");
    if (pthread_barrier_wait(&all) == PTHREAD_BARRIER_SERIAL_THREAD)
        planted_burn(100);
    pthread_barrier_wait(&all);
    MonEQ_EndPowerTag("inner");
    MonEQ_EndPowerTag("work");
    return unused;
}

int main(void)
{
    pthread_barrier_init(&all, NULL, THREADS);
    MonEQ_Initialize();
    MonEQ_StartPowerTag("parallel");
#ifdef _OPENMP
#pragma omp parallel num_threads(THREADS)
    work(NULL);
#else
    pthread_t others[THREADS - 1];
    for (int i = 0; i < THREADS - 1; i++)
        pthread_create(&others[i], NULL, work, NULL);
    work(NULL);
    for (int i = 0; i < THREADS - 1; i++)
        pthread_join(others[i], NULL);
#endif
    MonEQ_EndPowerTag("parallel");
    return MonEQ_Finalize();
}
