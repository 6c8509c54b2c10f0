/* Tags from threads that really run at once, which Python's cannot. */
#include <pthread.h>
#include <stddef.h>

#include "api/binding.h"

enum { THREADS = 4, CALLS = 200000 };

static void *work(void *failures)
{
    for (int i = 0; i < CALLS; i++) {
        *(int *)failures |= MonEQ_StartPowerTag("outer");
        *(int *)failures |= MonEQ_StartPowerTag("inner");
        *(int *)failures |= MonEQ_EndPowerTag("inner");
        *(int *)failures |= MonEQ_EndPowerTag("outer");
    }
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[THREADS];
    int failures[THREADS] = {0};
    if (argc != 2 || moneq_attach(argv[1], 0) != 0)
        return 2;
    int failed = MonEQ_StartPowerTag(NULL) != MONEQ_BAD_NAME;
    failed |= MonEQ_EndPowerTag("outer") != MONEQ_NOT_OPEN;
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, &failures[i]);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        failed |= failures[i];
    }
    moneq_detach();
    return failed;
}
