set(TRTCOMPILE_TENSORRT "" CACHE FILEPATH "libtensorrt_rtx.so.1, for the tests that call it")

foreach(name bindings lru_cache profiles tensorrt)
  add_executable(test_${name} test_${name}.cpp)
  target_include_directories(test_${name} PRIVATE ../src)
  target_link_libraries(test_${name} PRIVATE trtcompile::runtime)
  add_test(NAME ${name} COMMAND test_${name} ${TRTCOMPILE_TENSORRT})
endforeach()

# CUDA maps memory where ASan keeps a guard region.
set_tests_properties(tensorrt PROPERTIES ENVIRONMENT ASAN_OPTIONS=protect_shadow_gap=0)
