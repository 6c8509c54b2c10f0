/* The statuses of the original MonEQ. powermon_bgq.h includes this. */
#ifndef MONEQ_BGQ_ERR_H
#define MONEQ_BGQ_ERR_H

/* Where moneq.h has the same failure, it has the same number. */
#define MonEQ_SUCCESS 0
#define ENOTAGENTONRANK (-1)
#define EMKPWRTAGSP (-2)
#define EMKPWRTAG (-3)
#define EFINDPWRTAGNM (-4)
#define ESIGACTION (-5) /* never returned */
#define ESETTIMER (-6)
#define EOPENOUTPUT (-7)
#define EEMONERR (-8)
#define EFSTCOLLSHORT (-9)

typedef struct MonEQ_ERROR {
    int err_num;
    char *error_message;
} MonEQ_ERROR;

#ifdef __cplusplus
extern "C" {
#endif

#ifndef MONEQ_DISABLE
/* The text for the process's latest status, or for `error.err_num`. Do not change or free it. */
char *MonEQ_GetLastErrorMessage(void);
char *MonEQ_GetMessageForError(MonEQ_ERROR error);
#else
static inline char *MonEQ_GetLastErrorMessage(void)
{
    static char text[] = "moneq is disabled.";
    return text;
}
static inline char *MonEQ_GetMessageForError(MonEQ_ERROR error)
{
    return (void)error, MonEQ_GetLastErrorMessage();
}
#endif

#ifdef __cplusplus
}
#endif

#endif
