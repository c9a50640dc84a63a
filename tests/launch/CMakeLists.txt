lks_test(gpus SOURCES test_gpus.c LIBS lks_launch)
lks_test(doctor_host SOURCES test_doctor_host.c LIBS lks_commands)

add_library(fast_clock MODULE fast_clock.c)
set_target_properties(fast_clock PROPERTIES C_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)

add_library(fake_driver MODULE fake_driver.c)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 C_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin/fake-driver)

if(LKS_SANITIZE)
  find_package(MPI REQUIRED COMPONENTS C)
  add_library(mpi_leaks OBJECT mpi_leaks.c)
  target_link_libraries(mpi_leaks PRIVATE MPI::MPI_C)
  target_link_libraries(lks_launch INTERFACE $<TARGET_OBJECTS:mpi_leaks> ${MPI_C_LIBRARIES})
  add_dependencies(lks_launch mpi_leaks)
endif()
