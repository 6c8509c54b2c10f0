/* A stub of IBM's header. A process is on the node card that $PLANTED_CARD names. */
#include <stdlib.h>

typedef struct {
    struct {
        uint64_t UCI;
    } Kernel_Config;
} Personality_t;

__INLINE__ int planted_card(void)
{
    return getenv("PLANTED_CARD") ? atoi(getenv("PLANTED_CARD")) : 0;
}

__INLINE__ int Kernel_GetPersonality(Personality_t *personality, size_t size)
{
    personality->Kernel_Config.UCI = (uint64_t)planted_card();
    return size != sizeof *personality;
}
