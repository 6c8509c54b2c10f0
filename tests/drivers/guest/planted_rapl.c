/* Plants the RAPL registers of a Xeon, which read 0 under QEMU.
 *
 * It hooks the kernel's functions that read and write a model-specific register. Everything above
 * them, such as intel_rapl_msr, msr and perf's rapl, is Debian's own code. Load it before those.
 *
 * Its parameters, in /sys/module/planted_rapl/parameters, are:
 *
 *     watts    What the package and the DRAM draw from now on, such as "140,20".
 *     counts   Their energy registers, in the same form.
 *     limits   Their power limit registers.
 */
#include <linux/kprobes.h>
#include <linux/ktime.h>
#include <linux/module.h>
#include <linux/spinlock.h>

#include <asm/msr-index.h>

/* Power is in 1/8 W, energy in 2^-14 J and time in 2^-10 s. A Xeon's DRAM counts 2^-16 J,
 * whatever this register says. */
#define UNITS 0xa0e03
#define COUNTS_PER_WATT 8
#define PACKAGE_COUNTS_PER_JOULE (1 << 14)
#define DRAM_COUNTS_PER_JOULE (1 << 16)

#define RATED_POWER (150 * COUNTS_PER_WATT)
#define ENABLED_LIMIT(watts) (1ULL << 15 | (watts) * COUNTS_PER_WATT)

enum { PACKAGE, DRAM, DOMAINS };

struct domain {
    u32 watts;
    u32 counts_per_joule;
    u32 first_count;
    u64 microjoules; /* Since the register held first_count. */
};

/* The drivers take a counter that reads 0 as absent. */
static struct domain domains[DOMAINS] = {
    [PACKAGE] = {.watts = 40, .counts_per_joule = PACKAGE_COUNTS_PER_JOULE, .first_count = 1},
    [DRAM] = {.watts = 5, .counts_per_joule = DRAM_COUNTS_PER_JOULE, .first_count = 1},
};
static u64 updated_us;
static DEFINE_RAW_SPINLOCK(domains_lock);

/* The package's upper half is its short-term limit. The DRAM's limit is switched off. */
static unsigned long long limits[DOMAINS] = {
    [PACKAGE] = ENABLED_LIMIT(180) << 32 | ENABLED_LIMIT(140),
    [DRAM] = 30 * COUNTS_PER_WATT,
};
module_param_array(limits, ullong, NULL, 0444);

/* Takes the lock and brings the energies up to date. Returns the flags for unlock_domains. */
static unsigned long lock_domains(void)
{
    unsigned long flags;
    u64 now_us;

    raw_spin_lock_irqsave(&domains_lock, flags);
    now_us = ktime_get_ns() / NSEC_PER_USEC;
    for (int i = 0; i < DOMAINS; i++)
        domains[i].microjoules += (now_us - updated_us) * domains[i].watts;
    updated_us = now_us;
    return flags;
}

static void unlock_domains(unsigned long flags)
{
    raw_spin_unlock_irqrestore(&domains_lock, flags);
}

/* Returns a domain's energy register, which wraps at 32 bits. */
static u32 count(int index)
{
    unsigned long flags = lock_domains();
    struct domain domain = domains[index];

    unlock_domains(flags);
    return domain.first_count + domain.microjoules * domain.counts_per_joule / 1000000;
}

static int set_watts(const char *text, const struct kernel_param *parameter)
{
    unsigned long flags;
    u32 watts[DOMAINS];

    if (sscanf(text, "%u,%u", &watts[PACKAGE], &watts[DRAM]) != DOMAINS)
        return -EINVAL;
    flags = lock_domains();
    for (int i = 0; i < DOMAINS; i++)
        domains[i].watts = watts[i];
    unlock_domains(flags);
    return 0;
}
module_param_call(watts, set_watts, NULL, NULL, 0200);

static int set_counts(const char *text, const struct kernel_param *parameter)
{
    unsigned long flags;
    u32 counts[DOMAINS];

    if (sscanf(text, "%u,%u", &counts[PACKAGE], &counts[DRAM]) != DOMAINS)
        return -EINVAL;
    flags = lock_domains();
    for (int i = 0; i < DOMAINS; i++) {
        domains[i].first_count = counts[i];
        domains[i].microjoules = 0;
    }
    unlock_domains(flags);
    return 0;
}

static int get_counts(char *text, const struct kernel_param *parameter)
{
    return sysfs_emit(text, "%u,%u\n", count(PACKAGE), count(DRAM));
}
module_param_call(counts, set_counts, get_counts, NULL, 0644);

/* Notes the register's address, which is gone by the time that the function returns. */
static int before_read(struct kretprobe_instance *call, struct pt_regs *registers)
{
    *(u32 *)call->data = regs_get_kernel_argument(registers, 0);
    return 0;
}

static int after_read(struct kretprobe_instance *call, struct pt_regs *registers)
{
    switch (*(u32 *)call->data) {
    case MSR_RAPL_POWER_UNIT:
        regs_set_return_value(registers, UNITS);
        break;
    case MSR_PKG_POWER_INFO:
        regs_set_return_value(registers, RATED_POWER);
        break;
    case MSR_PKG_POWER_LIMIT:
        regs_set_return_value(registers, limits[PACKAGE]);
        break;
    case MSR_DRAM_POWER_LIMIT:
        regs_set_return_value(registers, limits[DRAM]);
        break;
    case MSR_PKG_ENERGY_STATUS:
        regs_set_return_value(registers, count(PACKAGE));
        break;
    case MSR_DRAM_ENERGY_STATUS:
        regs_set_return_value(registers, count(DRAM));
        break;
    }
    return 0;
}

/* The arguments are the register's address and the two halves of its value. */
static int before_write(struct kprobe *probe, struct pt_regs *registers)
{
    u32 address = regs_get_kernel_argument(registers, 0);
    u32 low = regs_get_kernel_argument(registers, 1);
    u64 high = regs_get_kernel_argument(registers, 2);

    if (address == MSR_PKG_POWER_LIMIT)
        limits[PACKAGE] = high << 32 | low;
    else if (address == MSR_DRAM_POWER_LIMIT)
        limits[DRAM] = high << 32 | low;
    return 0;
}

#define READ_PROBE(function)                                                             \
    {                                                                                    \
        .kp.symbol_name = function, .entry_handler = before_read, .handler = after_read, \
        .data_size = sizeof(u32), .maxactive = 32,                                       \
    }

static struct kretprobe read_probe = READ_PROBE("native_read_msr");
static struct kretprobe safe_read_probe = READ_PROBE("native_read_msr_safe");
static struct kretprobe *read_probes[] = {&read_probe, &safe_read_probe};
static struct kprobe write_probe = {
    .symbol_name = "native_write_msr_safe",
    .pre_handler = before_write,
};

static int __init plant(void)
{
    int error = register_kprobe(&write_probe);

    if (error)
        return error;
    error = register_kretprobes(read_probes, ARRAY_SIZE(read_probes));
    if (error)
        unregister_kprobe(&write_probe);
    return error;
}
module_init(plant);

MODULE_DESCRIPTION("Planted RAPL registers for moneq's tests");
/* The kernel offers kprobes only to modules that declare this. */
MODULE_LICENSE("GPL");
