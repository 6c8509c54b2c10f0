/* A stub of IBM's header: inline functions, and globals that one file must define. */
#include "planted.h"

#ifdef EMON_DEFINE_GLOBALS
struct domain_info {
    unsigned domain_id, k_const;
} domain_info[7] = {{1, 40}, {2, 32}, {3, 16}, {4, 12}, {6, 32}, {8, 40}, {7, 32}};
int is_set_up;
#endif

#define EMON_SetupPowerMeasurement() EMON_SetupPowerMeasurement2(0)

__INLINE__ int EMON_SetupPowerMeasurement2(int mode)
{
    is_set_up = mode == 0 && behave(planted_card(), "setup") == 0;
    if (!is_set_up)
        printf("The FPGA does not answer.\n");
    return is_set_up ? 0 : -1;
}

__INLINE__ double EMON_GetPower_impl(double volt[], double amps[])
{
    double watts = 0;
    if (!is_set_up)
        abort();
    if (behave(planted_card(), "read"))
        return -1;
    for (int slot = 0; slot < 14; slot++) {
        char name[16];
        snprintf(name, sizeof name, "volt%d", slot);
        volt[slot] = planted(planted_card(), name, 0);
        snprintf(name, sizeof name, "amps%d", slot);
        amps[slot] = planted(planted_card(), name, 0);
        watts += volt[slot] * amps[slot] * domain_info[slot / 2].k_const;
    }
    return watts;
}
