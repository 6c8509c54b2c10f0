/* A stub of IBM's header. No process is on compute card 0, which the original MonEQ needs. */
#define __INLINE__ static inline

__INLINE__ int bg_decodeComputeCardCoreOnNodeBoardUCI(uint64_t uci, unsigned *row, unsigned *column,
                                                      unsigned *midplane, unsigned *board,
                                                      unsigned *compute_card, unsigned *core)
{
    *row = 2;
    *column = 11;
    *midplane = 1;
    *board = (unsigned)uci;
    *compute_card = 5;
    *core = 0;
    return 0;
}
