# CPack reads this before it asks dpkg-shlibdeps what the package depends on.
# Only the C library links OpenBLAS, which a server can do without. The recommended packages bring it.
find_program(shlibdeps dpkg-shlibdeps REQUIRED)
set(SHLIBDEPS_EXECUTABLE ${shlibdeps} -xlibopenblas0)
