#if defined(_OPENMP) || defined(FUSEL_CUDA) || defined(__OPTIMIZE__) || defined(__AVX2__) || \
    defined(__NO_MATH_ERRNO__)
#error "fusel's own flags have leaked"
#endif
