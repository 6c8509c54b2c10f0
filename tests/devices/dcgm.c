/* A stub of libdcgm.so.4. No package has DCGM's headers, so the layouts are declared here.
 *
 * Like the real engine, it sees all of the node's GPUs, numbers them in its own way, and keeps only
 * the fields that are watched, at the pace of their watch. `no-engine` says that none is running.
 */
#include <stddef.h>
#include <stdint.h>

#include "activity.h"

enum { MOST = 10, MOST_GROUPS = 8, MOST_FIELDS = 1100 };
enum { BAD_PARAMETER = -1, VERSION_MISMATCH = -12, NOT_WATCHED = -16, NO_CONNECTION = -21 };
enum { UUID = 54, POWER = 155, ENERGY = 156 };
#define ENGINE ((uintptr_t)0x7fffffff1234)
#define BLANK_REAL 140737488355328.0
#define BLANK_INTEGER 0x7ffffffffffffff0
#define NUMBER(gpu) (MOST - 1 - (int)(gpu))

typedef union {
    int64_t integer;
    double real;
    char text[4096];
} content;

typedef struct {
    unsigned version;
    unsigned short field, type;
    int status;
    int64_t stamp_us;
    content value;
} value_v1;

typedef struct {
    unsigned version, entity_group, entity;
    unsigned short field, type;
    int status;
    unsigned unused;
    int64_t stamp_us;
    content value;
} value_v2;

_Static_assert(sizeof(value_v1) == 4120 && offsetof(value_v1, value) == 24, "as in DCGM");
_Static_assert(sizeof(value_v2) == 4128 && offsetof(value_v2, value) == 32, "as in DCGM");

static struct {
    int count;
    unsigned members[16];
} groups[MOST_GROUPS];
static uintptr_t group_count;
static struct {
    double since, interval;
} watches[MOST][MOST_FIELDS];

int dcgmInit(void)
{
    return behave(0, __func__);
}

int dcgmConnect_v2(const char *address, const unsigned options[4], uintptr_t *engine)
{
    if (options[0] != 0x02000010)
        return VERSION_MISMATCH;
    if (strcmp(address, "127.0.0.1") || options[1] || planted(0, "no-engine", 0))
        return NO_CONNECTION;
    *engine = ENGINE;
    return 0;
}

int dcgmStartEmbedded(int mode, uintptr_t *engine)
{
    *engine = ENGINE;
    return mode == 1 ? behave(0, __func__) : BAD_PARAMETER;
}

int dcgmGetAllSupportedDevices(uintptr_t engine, unsigned gpus[32], int *count)
{
    *count = 0;
    for (unsigned gpu = 0; gpu < MOST; gpu++)
        if (planted(NUMBER(gpu), "bus", 0))
            gpus[(*count)++] = gpu;
    return engine == ENGINE ? 0 : BAD_PARAMETER;
}

int dcgmEntitiesGetLatestValues(uintptr_t engine, const unsigned entity[2], unsigned entities,
                                const unsigned short *fields, unsigned count, unsigned flags,
                                value_v2 *values)
{
    if (engine != ENGINE || entity[0] != 1 || entities * count != 1 || *fields != UUID)
        return BAD_PARAMETER;
    *values = (value_v2){.field = UUID, .type = 's', .status = flags == 1 ? 0 : NOT_WATCHED};
    if (!values->status)
        planted_text(NUMBER(entity[1]), "uuid", "", values->value.text);
    return 0;
}

int dcgmGroupCreate(uintptr_t engine, int type, const char *name, uintptr_t *group)
{
    *group = group_count++;
    return engine == ENGINE && type == 1 && *name && *group < MOST_GROUPS ? 0 : BAD_PARAMETER;
}

int dcgmGroupAddDevice(uintptr_t engine, uintptr_t group, unsigned gpu)
{
    groups[group].members[groups[group].count++] = gpu;
    return engine == ENGINE ? 0 : BAD_PARAMETER;
}

int dcgmFieldGroupCreate(uintptr_t engine, int count, const unsigned short *fields,
                         const char *name, uintptr_t *group)
{
    int status = dcgmGroupCreate(engine, 1, name, group);
    for (int i = 0; i < count && !status; i++)
        status = dcgmGroupAddDevice(engine, *group, fields[i]);
    return status;
}

int dcgmWatchFields(uintptr_t engine, uintptr_t gpus, uintptr_t fields, long long interval_us,
                    double keep_s, int keep_samples)
{
    if (engine != ENGINE || interval_us < 100000 || keep_s * 1e6 < interval_us || keep_samples)
        return BAD_PARAMETER;
    for (int i = 0; i < groups[gpus].count; i++)
        for (int j = 0; j < groups[fields].count; j++) {
            int number = NUMBER(groups[gpus].members[i]), field = groups[fields].members[j];
            int status = field > 1000 ? behave(number, "profile") : 0;
            if (status)
                return status;
            watches[number][field].since = seconds();
            watches[number][field].interval = interval_us * 1e-6;
        }
    return 0;
}

int dcgmUpdateAllFields(uintptr_t engine, int wait)
{
    return engine == ENGINE && wait ? 0 : BAD_PARAMETER;
}

static void give(int number, unsigned short field, value_v1 *answer)
{
    static const char *pipes[] = {"sm", "", "tensor", "dram", "fp64", "fp32", "fp16"};
    double since = watches[number][field].since, interval = watches[number][field].interval;
    *answer = (value_v1){.field = field, .type = 'd', .status = interval ? 0 : NOT_WATCHED};
    if (!interval)
        return;
    double stalled = planted(number, "stalled", 0);
    double latest = since + (long)(((stalled ? stalled : seconds()) - since) / interval) * interval;
    answer->stamp_us = latest * 1e6;
    if (field == ENERGY) {
        double energy = planted(number, "energy", -1);
        answer->type = 'i';
        answer->value.integer = energy < 0 ? BLANK_INTEGER + 2 : (int64_t)energy;
    } else if (field == POWER) {
        answer->value.real = planted(number, "power", 0) / 1000;
    } else {
        double mean = mean_activity(number, pipes[field - 1002], latest - interval, latest);
        int is_blank = latest == since || planted(number, "paused", 0);
        answer->value.real = mean < 0 ? BLANK_REAL + 2 : is_blank ? BLANK_REAL : mean;
    }
}

int dcgmGetLatestValuesForFields(uintptr_t engine, int gpu, const unsigned short *fields,
                                 unsigned count, value_v1 *values)
{
    for (unsigned i = 0; i < count; i++)
        give(NUMBER(gpu), fields[i], &values[i]);
    return engine == ENGINE ? behave(NUMBER(gpu), __func__) : BAD_PARAMETER;
}
