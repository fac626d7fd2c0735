#pragma once
#define __LIBRARY_TYPES_H__ /* without it, cuDNN 8 declares the enum again */
typedef enum { MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL } libraryPropertyType;
