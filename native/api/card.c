/* Asks the site's EMON shim, moneq/backends/emon_shim.c, which node card this is. */
#include "api/core.h"

#include <dlfcn.h>

long moneq_node_card(void)
{
    long card = -1;
    void *shim = dlopen("libmoneq_emon.so", RTLD_LAZY | RTLD_LOCAL);
    if (shim) {
        long (*locate)(void) = (long (*)(void))dlsym(shim, "moneq_emon_node_card");
        card = locate ? locate() : -1;
        dlclose(shim);
    }
    dlerror(); /* The application's next dlerror must not report our failure. */
    return card;
}
