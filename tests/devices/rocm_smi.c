/* A stub of librocm_smi64. It is compiled against the header of 5.2.3. With ROCM_6 it has
 * the one function and the one layout by which later versions differ. */
#include <stdbool.h>
#include <stdint.h>

#include <rocm_smi/rocm_smi.h>

#include "planted.h"

#define BEHAVE(index)                                                                              \
    int status = behave((int)(index), __func__);                                                   \
    if (status)                                                                                    \
    return status
#define GIVE(target, value)                                                                        \
    BEHAVE(index);                                                                                 \
    double planted_value = (value);                                                                \
    *(target) = planted_value;                                                                     \
    return planted_value < 0 ? RSMI_STATUS_NOT_SUPPORTED : RSMI_STATUS_SUCCESS

rsmi_status_t rsmi_init(uint64_t flags)
{
    return flags == UINT64_C(0x400000000000000) ? behave(0, __func__) : RSMI_STATUS_BUSY;
}

rsmi_status_t rsmi_num_monitor_devices(uint32_t *count)
{
    for (*count = 0; planted((int)*count, "bus", 0); ++*count)
        continue;
    return RSMI_STATUS_SUCCESS;
}

rsmi_status_t rsmi_dev_pci_id_get(uint32_t index, uint64_t *id)
{
    GIVE(id, planted(index, "partition", 0) * (1 << 28) + planted(index, "bus", 0) * 256);
}

rsmi_status_t rsmi_dev_id_get(uint32_t index, uint16_t *id)
{
    GIVE(id, planted(index, "model", 0));
}

rsmi_status_t rsmi_dev_energy_count_get(uint32_t index, uint64_t *count, float *resolution,
                                        uint64_t *stamp)
{
    *resolution = 15.3f;
    *stamp = 0;
    GIVE(count, planted(index, "energy", -1));
}

rsmi_status_t rsmi_dev_power_ave_get(uint32_t index, uint32_t sensor, uint64_t *microwatts)
{
    GIVE(microwatts, sensor || planted(index, "is-mi300", 0) ? -1 : planted(index, "watts", -1) * 1e6);
}

#ifdef ROCM_6
rsmi_status_t rsmi_dev_power_get(uint32_t index, uint64_t *microwatts, uint32_t *type)
{
    *type = 1;
    GIVE(microwatts, planted(index, "watts", -1) * 1e6);
}

typedef struct {
    bool has_deep_sleep;
    uint32_t num_supported, current;
    uint64_t frequency[33];
} frequencies;
#else
typedef rsmi_frequencies_t frequencies;
#endif

rsmi_status_t rsmi_dev_gpu_clk_freq_get(uint32_t index, rsmi_clk_type_t type, rsmi_frequencies_t *f)
{
    BEHAVE(index);
    uint64_t hz = type == RSMI_CLK_TYPE_SYS ? 1700e6 : type == RSMI_CLK_TYPE_MEM ? 1600e6 : 1;
    frequencies answer = {.num_supported = 2, .current = planted(index, "level", 1)};
    answer.frequency[1] = hz;
    memcpy(f, &answer, sizeof answer);
    return RSMI_STATUS_SUCCESS;
}

rsmi_status_t rsmi_dev_temp_metric_get(uint32_t index, uint32_t sensor,
                                       rsmi_temperature_metric_t metric, int64_t *millidegrees)
{
    const int degrees[] = {
        [RSMI_TEMP_TYPE_EDGE] = 41, [RSMI_TEMP_TYPE_JUNCTION] = 52, [RSMI_TEMP_TYPE_MEMORY] = 47};
    GIVE(millidegrees, metric == RSMI_TEMP_CURRENT ? degrees[sensor] * 1000 : -1);
}

rsmi_status_t rsmi_dev_busy_percent_get(uint32_t index, uint32_t *percent)
{
    GIVE(percent, 87);
}

rsmi_status_t rsmi_dev_memory_busy_percent_get(uint32_t index, uint32_t *percent)
{
    GIVE(percent, 35);
}

rsmi_status_t rsmi_dev_memory_usage_get(uint32_t index, rsmi_memory_type_t type, uint64_t *bytes)
{
    GIVE(bytes, type == RSMI_MEM_TYPE_VRAM ? 9e9 : -1);
}

rsmi_status_t rsmi_dev_memory_total_get(uint32_t index, rsmi_memory_type_t type, uint64_t *bytes)
{
    GIVE(bytes, type == RSMI_MEM_TYPE_VRAM ? 64e9 : -1);
}

rsmi_status_t rsmi_dev_power_cap_get(uint32_t index, uint32_t sensor, uint64_t *microwatts)
{
    GIVE(microwatts, sensor ? -1 : planted(index, "limit", 500e6));
}

rsmi_status_t rsmi_dev_power_cap_range_get(uint32_t index, uint32_t sensor, uint64_t *highest,
                                           uint64_t *lowest)
{
    *lowest = 100e6;
    GIVE(highest, sensor ? -1 : 560e6);
}

rsmi_status_t rsmi_dev_power_cap_set(uint32_t index, uint32_t sensor, uint64_t microwatts)
{
    BEHAVE(index);
    plant(index, "limit", microwatts);
    return sensor ? RSMI_STATUS_INVALID_ARGS : RSMI_STATUS_SUCCESS;
}
