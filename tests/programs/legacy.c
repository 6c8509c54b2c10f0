/* Uses every call of the original MonEQ, in the way of its time. It is also valid C++. */
#include "powermon_bgq.h"

#include <mpi.h>
#include <string.h>

static void show(const char *label, double total, const double *values, int count)
{
    int i;
    printf("%s: %.2f", label, total);
    for (i = 0; total >= 0 && i < count; i++)
        printf(" %.2f", values[i]);
    printf("\n");
}

static void read_directly(void)
{
    double watts[7], other[7], volts[14], amps[14];
    uint32_t ratios[7];
    int ids[7], i;
    show("power", MonEQ_GetPower(), NULL, 0);
    show("domains", MonEQ_GetDomainPower(watts), watts, MonEQ_GetNumDomains());
    show("supply 1", MonEQ_GetDomainPowerByDCA(watts, other), other, 7);
    MonEQ_GetVTMRatio(ratios);
    if (MonEQ_GetVoltageAndCurrent(volts, amps) >= 0) {
        for (i = 0; i < 7; i++)
            watts[i] = ratios[i] * (volts[2 * i] * amps[2 * i] + volts[2 * i + 1] * amps[2 * i + 1]);
        show("from supplies", 0, watts, 7);
    }
    show("null", MonEQ_GetDomainPower(NULL), NULL, 0);
    MonEQ_GetDomainIDs(ids);
    for (i = 0; i < 7; i++)
        printf("id and ratio: %d %u\n", ids[i], (unsigned)ratios[i]);
    MonEQ_PrintDomainInfo();
    MonEQ_PrintVTMRatio();
    MonEQ_PrintPowerTagsList();
}

#define EXPECT(condition)                                                                          \
    if (!(condition))                                                                              \
    return fprintf(stderr, "not so: %s\n", #condition)

int main(int argc, char **argv)
{
    char name[32], *message;
    MonEQ_ERROR error = {EFINDPWRTAGNM, NULL};
    int rank, pass, is_monitor, monitors;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc > 1)
        (strcmp(argv[1], "auto") ? MonEQ_DisableCollection : MonEQ_DisableAutoCollection)();
    EXPECT(MonEQ_SetFirstCollectionDelay(2, 0) == EFSTCOLLSHORT);
    EXPECT(MonEQ_SetFirstCollectionDelay(3, 0) == MonEQ_SUCCESS);
    EXPECT(MonEQ_SetCollectionInterval(0, 20000) == MonEQ_SUCCESS);
    EXPECT(!MonEQ_MonitorAgentOnRank() && MonEQ_GetPower() == -1);
    EXPECT(MonEQ_Initialize() == MonEQ_SUCCESS);

    for (pass = 0; pass < 2 * MAX_TAGS; pass++) {
        strcpy(name, "work loop");
        EXPECT(MonEQ_StartPowerTag(name) == MonEQ_SUCCESS);
        strcpy(name, "overwritten");
        EXPECT(MonEQ_EndPowerTag("work loop") == MonEQ_SUCCESS);
    }
    EXPECT(MonEQ_EndPowerTag(name) == EFINDPWRTAGNM);
    message = MonEQ_GetLastErrorMessage();
    EXPECT(strstr(message, "not started") && !strcmp(message, MonEQ_GetMessageForError(error)));

    is_monitor = MonEQ_MonitorAgentOnRank();
    EXPECT(is_monitor || MonEQ_GetPower() == -1);
    if (rank == 0)
        read_directly();
    MPI_Allreduce(&is_monitor, &monitors, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    EXPECT(monitors == 1 && MonEQ_GetNumDCA() == 2);
    EXPECT(MonEQ_Finalize() == MonEQ_SUCCESS);
    return MPI_Finalize();
}
