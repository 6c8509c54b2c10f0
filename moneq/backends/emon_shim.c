/* Blue Gene/Q's EMON is a header of inline functions, with no symbol to load. This gives it some.
 * Build it with the compute nodes' compiler, and put it on the loader's path:
 *
 *   cc -O2 -shared -fPIC -I$DRIVER -I$DRIVER/spi/include/kernel/cnk emon_shim.c \
 *       -o libmoneq_emon.so
 *
 * DRIVER is /bgsys/drivers/ppcfloor. IBM's functions exist only when inlined, so -O2 is needed.
 */
#include <stdint.h>
#include <stdio.h>

#include <hwi/include/common/uci.h>
#include <spi/include/kernel/location.h>

#define EMON_DEFINE_GLOBALS
#include <spi/include/emon/emon.h>

enum { DOMAINS = 7, SUPPLIES = 2 };

/* emon.py has this layout too. */
struct reading {
    double total_watts;
    double watts[DOMAINS];
    double volts[DOMAINS * SUPPLIES];
    double amps[DOMAINS * SUPPLIES];
};

/* Row, column, midplane and card, a byte each, or -1. */
long moneq_emon_node_card(void)
{
    Personality_t personality;
    unsigned row, column, midplane, card, compute_card, core;
    if (Kernel_GetPersonality(&personality, sizeof personality) != 0)
        return -1;
    bg_decodeComputeCardCoreOnNodeBoardUCI(personality.Kernel_Config.UCI, &row, &column,
                                           &midplane, &card, &compute_card, &core);
    return (long)(row << 24 | column << 16 | midplane << 8 | card);
}

/* A read before this would be scaled for the wrong FPGA. */
int moneq_emon_setup(void)
{
    return EMON_SetupPowerMeasurement();
}

int moneq_emon_read(struct reading *reading)
{
    int slot;
    reading->total_watts = EMON_GetPower_impl(reading->volts, reading->amps);
    if (reading->total_watts < 0)
        return -1;
    for (slot = 0; slot < DOMAINS; slot++)
        reading->watts[slot] = 0;
    for (slot = 0; slot < DOMAINS * SUPPLIES; slot++) {
        /* EMON gives a transformer's output voltage with its input current. */
        reading->amps[slot] *= domain_info[slot / SUPPLIES].k_const;
        reading->watts[slot / SUPPLIES] += reading->volts[slot] * reading->amps[slot];
    }
    return 0;
}
