/* Plants energy from C, C++ and Fortran, as tests/support/planted.py does from Python. */
#ifdef __cplusplus
extern "C"
#endif
void planted_burn(int joules);
