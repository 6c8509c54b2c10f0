/* A stub of libmicmgmt. It aborts on a snapshot that is leaked or used after it is freed. */
#include <stdint.h>

#include "planted.h"

struct mic_device {
    int number;
};

#ifndef MICLIB_INCLUDE_MICLIB_H_
struct mic_devices_list;
struct mic_power_util_info;
struct mic_thermal_info;
struct mic_cores_info;
struct mic_device_mem;
struct mic_power_limit;
#endif

enum { CARDS = 8, TOPICS = 5, GOOD = 0 };
static struct mic_device cards[CARDS];
static struct snapshot {
    int card, is_taken;
} snapshots[CARDS][TOPICS];

int mic_get_devices(struct mic_devices_list **list)
{
    *list = (struct mic_devices_list *)cards;
    return behave(0, __func__);
}

int mic_free_devices(struct mic_devices_list *list)
{
    return list == NULL;
}

int mic_get_ndevices(struct mic_devices_list *list, int *count)
{
    for (*count = 0; planted(*count, "inst", -1) >= 0;)
        ++*count;
    return list == NULL;
}

int mic_get_device_at_index(struct mic_devices_list *list, int index, int *number)
{
    *number = index;
    return list == NULL;
}

int mic_open_device(struct mic_device **card, uint32_t number)
{
    cards[number].number = (int)number;
    *card = &cards[number];
    return behave((int)number, __func__);
}

static int card_of(void *handle)
{
    struct snapshot *snapshot = handle;
    if (!snapshot->is_taken)
        abort();
    return snapshot->card;
}

#define TOPIC(index, name, type)                                \
    int mic_get_##name(struct mic_device *card, type **handle)  \
    {                                                           \
        struct snapshot *own = &snapshots[card->number][index]; \
        int status = behave(card->number, __func__);            \
        if (own->is_taken)                                      \
            abort();                                            \
        *own = (struct snapshot){card->number, status == 0};    \
        *handle = status ? NULL : (type *)own;                  \
        return status;                                          \
    }                                                           \
    int mic_free_##name(type *handle)                           \
    {                                                           \
        card_of(handle);                                        \
        return ((struct snapshot *)handle)->is_taken = 0;       \
    }

TOPIC(0, power_utilization_info, struct mic_power_util_info)
TOPIC(1, thermal_info, struct mic_thermal_info)
TOPIC(2, cores_info, struct mic_cores_info)
TOPIC(3, memory_info, struct mic_device_mem)
TOPIC(4, power_limit, struct mic_power_limit)

#define GETTER(function, topic, type, name, otherwise)            \
    int function(struct topic *handle, type *value)               \
    {                                                             \
        *value = (type)planted(card_of(handle), name, otherwise); \
        return 0;                                                 \
    }

#define READING(before, after, name, otherwise)                                               \
    GETTER(mic_get_##before##_readings##after, mic_power_util_info, uint32_t, name, otherwise) \
    GETTER(mic_get_##before##_sensor_sts##after, mic_power_util_info, uint32_t, name ".status", GOOD)

READING(total_power, _w0, "tot0", 115e6)
READING(total_power, _w1, "tot1", 114e6)
READING(inst_power, , "inst", 0)
READING(max_inst_power, , "imax", 129e6)
READING(pcie_power, , "pcie", 38e6)
READING(c2x3_power, , "c2x3", 29e6)
READING(c2x4_power, , "c2x4", 46e6)
READING(vccp_power, , "vccp", 50e6)
READING(vddg_power, , "vddg", 10e6)
READING(vddq_power, , "vddq", 25e6)
READING(vccp_voltage, , "vccp-voltage", 1033000)
READING(vddg_voltage, , "vddg-voltage", 1000000)
READING(vddq_voltage, , "vddq-voltage", 1501000)

#define TEMPERATURE(name, type, degrees)                                  \
    GETTER(mic_get_##name##_temp, mic_thermal_info, type, #name "-temp", degrees) \
    GETTER(mic_is_##name##_temp_valid, mic_thermal_info, int, #name "-temp.valid", 1)

TEMPERATURE(die, uint32_t, 57)
TEMPERATURE(fanin, uint16_t, 31)
TEMPERATURE(fanout, uint16_t, 44)
TEMPERATURE(gddr, uint16_t, 39)
TEMPERATURE(vccp, uint16_t, 41)
TEMPERATURE(vddg, uint16_t, 42)
TEMPERATURE(vddq, uint16_t, 43)

#ifndef OLD_VERSION
GETTER(mic_get_fan_rpm, mic_thermal_info, uint32_t, "fan", 2700)
#endif
GETTER(mic_get_cores_frequency, mic_cores_info, uint32_t, "freq", 1090909)
GETTER(mic_get_cores_voltage, mic_cores_info, uint32_t, "volt", 914000)
GETTER(mic_get_memory_frequency, mic_device_mem, uint32_t, "gfreq", 2750000)
GETTER(mic_get_memory_voltage, mic_device_mem, uint32_t, "gvolt", 1501000)
GETTER(mic_get_power_phys_limit, mic_power_limit, uint32_t, "phys", 300)
GETTER(mic_get_power_hmrk, mic_power_limit, uint32_t, "hmrk", 255)
GETTER(mic_get_power_lmrk, mic_power_limit, uint32_t, "lmrk", 245)
