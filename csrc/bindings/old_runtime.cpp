// What GCC 12's headers expect of libstdc++, and that of manylinux_2_28 lacks. Only `make wheel`
// links this.
#include <new>
#include <sstream>

template std::stringstream::basic_stringstream();
template std::ostringstream::basic_ostringstream();

void std::__throw_bad_array_new_length() { throw std::bad_array_new_length(); }
