// The cache of graphs keeps what was used last, and frees the rest.
#include <memory>

#include "check.h"
#include "lru_cache.h"

int main() {
  const auto token = std::make_shared<int>();
  trtcompile::LruCache<int, std::shared_ptr<int>> cache(2);
  cache[1] = cache[2] = token;
  CHECK(cache[2] && cache[1]);
  CHECK(!cache[3]);  // which evicts 2
  CHECK(token.use_count() == 2);
  CHECK(cache[1] && !cache[2]);

  for (int key = 0; key < 1000; ++key) cache[key] = token;
  CHECK(token.use_count() == 3);

  trtcompile::LruCache<int, int> single(1);
  single[1] = 5;
  CHECK(single[1] == 5 && single[2] == 0 && single[1] == 0);
}
