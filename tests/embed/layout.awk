# Turns a C header into a C99 program that prints the layout of its structs and its constants.

BEGIN {
  print "#include <stdio.h>"
  print "#include \"tidegate/tidegate.h\""
  print "int main(void) {"
}

{ sub(/\/\/.*/, "") }

/^typedef struct [a-z_]+ \{/ {
  type = $3
  printf "printf(\"struct %s %%zu\\n\", sizeof(%s));\n", type, type
  next
}

/^\}/ { type = "" }

# A field is the first line of a declaration: a name before ";" or "[", or a function's after "(*".
type != "" && /^  [a-z]/ {
  if (match($0, /\(\*[a-z_]+\)/)) {
    field = substr($0, RSTART + 2, RLENGTH - 3)
  } else {
    match($0, /[a-z_0-9]+[;[]/)
    field = substr($0, RSTART, RLENGTH - 1)
  }
  printf "printf(\"field %s.%s %%zu %%zu\\n\", offsetof(%s, %s), sizeof(((%s*)0)->%s));\n",
         type, field, type, field, type, field
}

{
  while (match($0, /TG_[A-Z_]+ = /)) {
    name = substr($0, RSTART, RLENGTH - 3)
    printf "printf(\"constant %s %%d\\n\", %s);\n", name, name
    $0 = substr($0, RSTART + RLENGTH)
  }
}

END { print "return 0;\n}" }
