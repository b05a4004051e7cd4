// The two assertions of the unit tests. A failure ends the program.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <typeinfo>

#define CHECK(...) check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

/// The statement must throw exactly this type, with `text` in its message.
#define CHECK_THROWS(Type, text, ...) \
  check_throws<Type>([&] { __VA_ARGS__; }, text, __FILE__, __LINE__)

inline void check(bool holds, const std::string& what, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, what.c_str());
  std::exit(1);
}

template <class Type, class Statement>
void check_throws(Statement statement, const std::string& text, const char* file, int line) {
  try {
    statement();
  } catch (const std::exception& error) {
    const std::string message = error.what();
    return check(typeid(error) == typeid(Type) && message.find(text) != std::string::npos,
                 std::string("threw ") + typeid(error).name() + ": " + message, file, line);
  }
  check(false, "nothing was thrown", file, line);
}
