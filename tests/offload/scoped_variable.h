// Sets an environment variable for a scope. Make it before any thread that may read one.

#ifndef TIDEGATE_TESTS_OFFLOAD_SCOPED_VARIABLE_H_
#define TIDEGATE_TESTS_OFFLOAD_SCOPED_VARIABLE_H_

#include <cstdlib>
#include <optional>
#include <string>

namespace tidegate::test {

// NOLINTBEGIN(concurrency-mt-unsafe)
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* const before = std::getenv(name)) before_ = before;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() {
    if (before_) {
      setenv(name_, before_->c_str(), 1);
    } else {
      unsetenv(name_);
    }
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_OFFLOAD_SCOPED_VARIABLE_H_
