/* A stub of libamd_smi of ROCm 6, or with ROCM_7 of ROCm 7. No package has its header, so the
 * types are declared here. Define AMDSMI_HEADER to compile it against a real one instead. */
#include <stdint.h>

#include "planted.h"

#ifdef AMDSMI_HEADER
#include AMDSMI_HEADER
#else
typedef int amdsmi_status_t, amdsmi_temperature_type_t, amdsmi_temperature_metric_t;
typedef int amdsmi_memory_type_t, amdsmi_clk_type_t;
typedef struct {
#ifdef ROCM_7
    uint64_t socket_power;
#endif
    uint32_t current_socket_power, average_socket_power, gfx_voltage, rest[14];
} amdsmi_power_info_t;
typedef struct {
    uint64_t power_cap, default_power_cap, dpm_cap, min_power_cap, max_power_cap, rest[3];
} amdsmi_power_cap_info_t;
typedef struct {
    uint32_t gfx_activity, umc_activity, rest[14];
} amdsmi_engine_usage_t;
typedef struct {
    uint32_t clk, rest[7];
} amdsmi_clk_info_t;
enum { AMDSMI_INIT_AMD_GPUS = 2, AMDSMI_STATUS_NOT_SUPPORTED = 2, AMDSMI_STATUS_BUSY = 30 };
enum { AMDSMI_CLK_TYPE_GFX = 0, AMDSMI_CLK_TYPE_MEM = 4, AMDSMI_MEM_TYPE_VRAM = 0 };
enum { AMDSMI_TEMP_CURRENT = 0 };
#endif

#define BEHAVE(handle)                                                                             \
    int number = (int)(intptr_t)(handle)-1, status = behave(number, __func__);                     \
    if (status)                                                                                    \
    return status
#define GIVE(target, value)                                                                        \
    BEHAVE(handle);                                                                                \
    double planted_value = (value);                                                                \
    *(target) = planted_value;                                                                     \
    return planted_value < 0 ? AMDSMI_STATUS_NOT_SUPPORTED : 0

amdsmi_status_t amdsmi_init(uint64_t flags)
{
    int is_right = flags == AMDSMI_INIT_AMD_GPUS && getenv("RSMI_MUTEX_THREAD_ONLY");
    return is_right ? behave(0, __func__) : AMDSMI_STATUS_BUSY;
}

amdsmi_status_t amdsmi_get_socket_handles(uint32_t *count, void **sockets)
{
    uint32_t found;
    for (found = 0; planted((int)found, "bus", 0); found++)
        if (sockets && found < *count)
            sockets[found] = (void *)(intptr_t)(found + 1);
    *count = found;
    return 0;
}

amdsmi_status_t amdsmi_get_processor_handles(void *socket, uint32_t *count, void **processors)
{
    if (processors)
        *processors = socket;
    *count = 1;
    return 0;
}

amdsmi_status_t amdsmi_get_gpu_bdf_id(void *handle, uint64_t *id)
{
    GIVE(id, planted(number, "partition", 0) * (1 << 28) + planted(number, "bus", 0) * 256);
}

amdsmi_status_t amdsmi_get_gpu_id(void *handle, uint16_t *id)
{
    GIVE(id, planted(number, "model", 0));
}

amdsmi_status_t amdsmi_get_energy_count(void *handle, uint64_t *count, float *resolution,
                                        uint64_t *stamp)
{
    *resolution = 15.3f;
    *stamp = 0;
    GIVE(count, planted(number, "energy", -1));
}

amdsmi_status_t amdsmi_get_power_info(void *handle, amdsmi_power_info_t *info)
{
    BEHAVE(handle);
    uint32_t watts = planted(number, "watts", 0xFFFF), is_mi300 = planted(number, "is-mi300", 0);
    *info = (amdsmi_power_info_t){.gfx_voltage = 806};
    info->current_socket_power = is_mi300 ? watts : 0xFFFF;
    info->average_socket_power = is_mi300 ? 0xFFFF : watts;
#ifdef ROCM_7
    info->socket_power = watts;
#endif
    return 0;
}

amdsmi_status_t amdsmi_get_temp_metric(void *handle, amdsmi_temperature_type_t sensor,
                                       amdsmi_temperature_metric_t metric, int64_t *degrees)
{
    GIVE(degrees, metric == AMDSMI_TEMP_CURRENT ? ((const int[]){41, 52, 47})[sensor] : -1);
}

amdsmi_status_t amdsmi_get_gpu_activity(void *handle, amdsmi_engine_usage_t *usage)
{
    usage->umc_activity = 35;
    GIVE(&usage->gfx_activity, 87);
}

amdsmi_status_t amdsmi_get_gpu_memory_usage(void *handle, amdsmi_memory_type_t type, uint64_t *bytes)
{
    GIVE(bytes, type == AMDSMI_MEM_TYPE_VRAM ? 9e9 : -1);
}

amdsmi_status_t amdsmi_get_gpu_memory_total(void *handle, amdsmi_memory_type_t type, uint64_t *bytes)
{
    GIVE(bytes, type == AMDSMI_MEM_TYPE_VRAM ? 64e9 : -1);
}

amdsmi_status_t amdsmi_get_clock_info(void *handle, amdsmi_clk_type_t type, amdsmi_clk_info_t *info)
{
    double mhz = type == AMDSMI_CLK_TYPE_GFX ? 1700 : type == AMDSMI_CLK_TYPE_MEM ? 1600 : -1;
    GIVE(&info->clk, planted(number, "level", 1) == 1 ? mhz : 0xFFFF);
}

amdsmi_status_t amdsmi_get_power_cap_info(void *handle, uint32_t sensor,
                                          amdsmi_power_cap_info_t *info)
{
    *info = (amdsmi_power_cap_info_t){.min_power_cap = 100e6, .max_power_cap = 560e6};
    GIVE(&info->power_cap, sensor ? -1 : planted(number, "limit", 500e6));
}

amdsmi_status_t amdsmi_set_power_cap(void *handle, uint32_t sensor, uint64_t microwatts)
{
    BEHAVE(handle);
    plant(number, "limit", microwatts);
    return sensor ? AMDSMI_STATUS_NOT_SUPPORTED : 0;
}
