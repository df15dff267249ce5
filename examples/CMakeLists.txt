add_program(fusel-minimal minimal.cpp)
add_program(fusel-own-loss own_loss.cpp)
add_program(fusel-own-student own_student.cpp)
add_program(fusel-tour tour.cpp)
add_program(fusel-compare compare/corpus.cpp compare/main.cpp compare/report.cpp
            compare/training.cpp compare/builtin_text.cpp)
add_program(fusel-data-parallel data_parallel.cpp)
