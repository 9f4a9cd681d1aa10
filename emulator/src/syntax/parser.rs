//! Recursive descent over PTX's grammar.

use std::collections::HashMap;

use super::lexer::{Token, tokenize};
use super::{Function, Instruction, Operand, Origin, Signature, Source, Space, Statement, Type, Variable};
use crate::ParseError;

const MAX_NESTING: u32 = 32;
const MAX_VARIABLE_BYTES: u32 = 1 << 30;
/// Of a longer chain of inlined calls, only the outermost are kept.
const MAX_CALLERS: usize = 32;
const MAX_ALIGNMENT: u32 = 1 << 16;

type Parsed<T> = Result<T, ParseError>;

pub(crate) fn parse(text: &str) -> Parsed<Source> {
    let tokens = tokenize(text)?;
    Parser { text, tokens, position: 0, depth: 0, origin: Origin::default(), origins: HashMap::new() }
        .source()
}

struct Parser<'a> {
    text: &'a str,
    tokens: Vec<Token<'a>>,
    position: usize,
    depth: u32,
    origin: Origin,
    /// By file, line and column, the latest `.loc` there, which is what `inlined_at` refers to.
    origins: HashMap<[u32; 3], Origin>,
}

fn number(text: &str) -> Option<Operand> {
    let text = text.strip_suffix('U').unwrap_or(text);
    let integer = |digits, radix| Some(Operand::Integer(u64::from_str_radix(digits, radix).ok()? as i64));
    match text.split_at_checked(2).unwrap_or_default() {
        ("0f" | "0F", digits) if digits.len() == 8 => {
            u32::from_str_radix(digits, 16).ok().map(Operand::Single)
        }
        ("0d" | "0D", digits) if digits.len() == 16 => {
            Some(Operand::Double(f64::from_bits(u64::from_str_radix(digits, 16).ok()?)))
        }
        ("0x" | "0X", digits) => integer(digits, 16),
        ("0b" | "0B", digits) => integer(digits, 2),
        _ if text.contains(['.', 'e', 'E']) => text.parse().ok().map(Operand::Double),
        _ => integer(text, if text.starts_with('0') { 8 } else { 10 }),
    }
}

fn flatten(operand: Operand) -> Vec<Operand> {
    match operand {
        Operand::List(items) => items.into_iter().flat_map(flatten).collect(),
        single => vec![single],
    }
}

/// Tokens.
impl<'a> Parser<'a> {
    /// The next token, or the empty string at the end.
    fn peek(&self) -> &'a str {
        self.tokens.get(self.position).map_or("", |token| token.text)
    }

    fn line(&self) -> u32 {
        self.tokens.get(self.position).or(self.tokens.last()).map_or(1, |token| token.line)
    }

    fn fail<T>(&self, message: impl Into<String>) -> Parsed<T> {
        Err(ParseError { line: self.line(), message: message.into() })
    }

    fn expected<T>(&self, what: &str) -> Parsed<T> {
        match self.peek() {
            "" => self.fail(format!("expected {what}, but the file ends")),
            found => self.fail(format!("expected {what}, found `{found:.60}`")),
        }
    }

    /// Takes the next token if `convert` accepts it.
    fn take<T>(&mut self, convert: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
        let value = convert(self.tokens.get(self.position)?.text)?;
        self.position += 1;
        Some(value)
    }

    fn require<T>(&mut self, what: &str, convert: impl FnOnce(&'a str) -> Option<T>) -> Parsed<T> {
        self.take(convert).map_or_else(|| self.expected(what), Ok)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.take(|token| (token == text).then_some(())).is_some()
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text) { Ok(()) } else { self.expected(&format!("`{text}`")) }
    }

    fn name(&mut self) -> Parsed<String> {
        let starts_name = |first: char| first.is_ascii_alphabetic() || "_$%".contains(first);
        self.require("a name", |token| token.starts_with(starts_name).then(|| token.to_owned()))
    }

    fn size(&mut self) -> Parsed<u32> {
        self.require("a size", |token| match number(token)? {
            Operand::Integer(value) => value.try_into().ok(),
            _ => None,
        })
    }

    fn space(&mut self) -> Option<Space> {
        self.take(|token| Space::parse(token.strip_prefix('.')?))
    }

    fn element_type(&mut self) -> Parsed<Type> {
        self.require("a scalar type of up to 64 bits", |token| Type::parse(token.strip_prefix('.')?))
    }

    fn skip_past(&mut self, end: &str) -> Parsed<()> {
        while !self.eat(end) {
            self.require(&format!("`{end}`"), Some)?;
        }
        Ok(())
    }

    /// Skips what follows the last token on its line.
    fn skip_line(&mut self) {
        let line = self.tokens[self.position - 1].line;
        self.position += self.tokens[self.position..].iter().take_while(|token| token.line == line).count();
    }

    /// Comma-separated items, and the token that ends them.
    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() && !self.eat(",") {
                return self.expected(&format!("`,` or `{end}`"));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth == MAX_NESTING {
            return self.fail(format!("nested deeper than the limit of {MAX_NESTING}"));
        }
        self.depth += 1;
        let result = inner(self);
        self.depth -= 1;
        result
    }
}

/// Declarations.
impl Parser<'_> {
    fn source(mut self) -> Parsed<Source> {
        let mut source = Source { bytes: self.text.len(), ..Source::default() };
        self.expect(".version")?;
        self.require("a version", number)?;
        self.expect(".target")?;
        source.target = self.name()?;
        while self.eat(",") {
            self.name()?;
        }
        self.expect(".address_size")?;
        self.require("64-bit addresses", |token| (token == "64").then_some(()))?;
        while !self.peek().is_empty() {
            while [".visible", ".extern", ".weak", ".common"].iter().any(|linkage| self.eat(linkage)) {}
            if self.eat(".file") {
                let index = self.size()?;
                let name = self.require("a file name", |token| token.strip_prefix('"')?.strip_suffix('"'))?;
                source.files.insert(index, name.to_owned());
                self.skip_line();
            } else if self.eat(".section") {
                self.skip_past("}")?;
            } else if self.eat(".pragma") {
                self.skip_past(";")?;
            } else if let Some(space) = self.space() {
                source.variables.extend(self.variables(space)?);
            } else {
                let (function, has_body) = self.function()?;
                source.callable.extend((!function.is_entry).then(|| function.name.clone()));
                source.functions.extend(has_body.then_some(function));
            }
        }
        Ok(source)
    }

    /// What stands between a variable's space and its name, as a nameless variable.
    fn variable_type(&mut self, space: Space) -> Parsed<Variable> {
        let alignment = if self.eat(".align") { self.size()? } else { 1 };
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            return self.fail(format!("the alignment must be a power of two up to {MAX_ALIGNMENT}"));
        }
        let count = [(".v2", 2), (".v4", 4)].into_iter().find(|(word, _)| self.eat(word)).map_or(1, |v| v.1);
        let element = self.element_type()?;
        if self.eat(".ptr") {
            self.space();
            if self.eat(".align") {
                self.size()?;
            }
        }
        let size = count * element.bytes();
        let name = String::new();
        let initializer = Vec::new();
        Ok(Variable { name, space, element, alignment: alignment.max(size), size, initializer })
    }

    fn declarator(&mut self, mut variable: Variable) -> Parsed<Variable> {
        variable.name = self.name()?;
        while self.eat("[") {
            variable.size = variable.size.saturating_mul(if self.peek() == "]" { 0 } else { self.size()? });
            self.expect("]")?;
        }
        if self.eat("=") {
            variable.initializer = flatten(self.operand()?);
            let given = (variable.initializer.len() as u32).saturating_mul(variable.element.bytes());
            if variable.size == 0 {
                variable.size = given;
            } else if given > variable.size {
                return self.fail(format!("`{}` has more initial values than elements", variable.name));
            }
        }
        if variable.size > MAX_VARIABLE_BYTES {
            return self.fail(format!("`{}` is larger than the limit of 1 GiB", variable.name));
        }
        Ok(variable)
    }

    fn variables(&mut self, space: Space) -> Parsed<Vec<Variable>> {
        let template = self.variable_type(space)?;
        self.list(";", |parser| parser.declarator(template.clone()))
    }

    /// Only a prototype may have `.reg` among them, since it matters only to calls through it.
    fn parameters(&mut self, is_prototype: bool) -> Parsed<Vec<Variable>> {
        if !self.eat("(") {
            return Ok(Vec::new());
        }
        self.list(")", |parser| {
            if !(is_prototype && parser.eat(".reg")) {
                parser.expect(".param")?;
            }
            let template = parser.variable_type(Space::Param)?;
            parser.declarator(template)
        })
    }

    /// What follows `.callprototype`.
    fn prototype(&mut self) -> Parsed<Signature> {
        let results = self.parameters(true)?;
        self.expect("_")?;
        let parameters = self.parameters(true)?;
        self.skip_past(";")?;
        Ok(Signature::of(&results, &parameters))
    }

    /// A function, and whether it has a body.
    fn function(&mut self) -> Parsed<(Function, bool)> {
        let is_entry = self.eat(".entry");
        if !is_entry && !self.eat(".func") {
            return self.expected("a function or a variable");
        }
        let results = self.parameters(false)?;
        let name = self.name()?;
        let parameters = self.parameters(false)?;
        let mut function = Function { name, is_entry, results, parameters, ..Function::default() };
        while let Some(directive) = self.take(|token| token.strip_prefix('.')) {
            if directive == "pragma" {
                self.skip_past(";")?;
                continue;
            }
            let mut sizes = [1; 3];
            for size in &mut sizes {
                if self.eat(",") || self.peek().starts_with(|first: char| first.is_ascii_digit()) {
                    *size = self.size()?;
                }
            }
            match directive {
                "maxntid" => function.max_threads = Some(sizes),
                "reqntid" => function.required_threads = Some(sizes),
                "reqnctapercluster" => function.required_cluster = Some(sizes),
                "maxclusterrank" => function.max_cluster_blocks = Some(sizes[0]),
                "explicitcluster" => function.needs_cluster = true,
                "minnctapersm"
                | "maxnctapersm"
                | "maxnreg"
                | "noreturn"
                | "abi_preserve"
                | "abi_preserve_control" => {}
                _ => return self.fail(format!("unknown directive `.{directive}`")),
            }
        }
        if self.eat(";") {
            return Ok((function, false));
        }
        self.expect("{")?;
        self.origin = Origin::default();
        function.body = self.statements()?;
        Ok((function, true))
    }
}

/// Statements.
impl Parser<'_> {
    fn statements(&mut self) -> Parsed<Vec<Statement>> {
        let mut body = Vec::new();
        while !self.eat("}") {
            if self.eat("{") {
                body.push(Statement::Scope(self.nested(Self::statements)?));
            } else if self.eat(".loc") {
                self.origin = self.location()?;
            } else if self.eat(".pragma") || self.peek() == ";" {
                self.skip_past(";")?;
            } else if self.eat(".reg") {
                let element = if self.eat(".b128") { Type::B128 } else { self.element_type()? };
                body.extend(self.list(";", |parser| parser.registers(element))?);
            } else if let Some(space) = self.space() {
                body.extend(self.variables(space)?.into_iter().map(Statement::Variable));
            } else if self.tokens.get(self.position + 1).is_some_and(|token| token.text == ":") {
                let name = self.name()?;
                self.expect(":")?;
                if self.eat(".branchtargets") || self.eat(".calltargets") {
                    body.push(Statement::Targets { name, members: self.list(";", Self::name)? });
                } else if self.eat(".callprototype") {
                    body.push(Statement::Prototype(name, self.prototype()?));
                } else {
                    body.push(Statement::Label(name));
                }
            } else {
                body.push(Statement::Instruction(self.instruction()?));
            }
        }
        Ok(body)
    }

    /// What follows `.loc`. The line 0 stands for none.
    fn location(&mut self) -> Parsed<Origin> {
        let file = self.size()?;
        let line = self.size()?;
        let start = self.position;
        self.skip_line();
        let words = Vec::from_iter(self.tokens[start..self.position].iter().map(|token| token.text));
        let number = |index: usize| words.get(index).and_then(|word| word.parse().ok()).unwrap_or(0);
        let mut chain = vec![(file, line)];
        if let Some(keyword) = words.iter().position(|&word| word == "inlined_at") {
            let caller = [1, 2, 3].map(|offset| number(keyword + offset));
            match self.origins.get(&caller) {
                Some(callers) => chain.extend(&callers[callers.len().saturating_sub(MAX_CALLERS)..]),
                None => chain.push((caller[0], caller[1])),
            }
        }
        let origin = Origin::from_iter(chain.into_iter().filter(|&(_, line)| line > 0));
        self.origins.insert([file, line, number(0)], origin.clone());
        Ok(origin)
    }

    fn registers(&mut self, element: Type) -> Parsed<Statement> {
        let name = self.name()?;
        let mut count = None;
        if self.eat("<") {
            count = Some(self.size()?);
            self.expect(">")?;
        }
        Ok(Statement::Registers { name, count, element })
    }

    fn instruction(&mut self) -> Parsed<Instruction> {
        let first = self.position;
        let line = self.line();
        let guard = match self.eat("@") {
            true if self.eat("!") => Some(Operand::Not(self.name()?)),
            true => Some(Operand::Name(self.name()?, 0)),
            false => None,
        };
        let mut opcode = self.name().or_else(|_| self.expected("an instruction or `}`"))?;
        while let Some(modifier) = self.take(|token| token.starts_with('.').then_some(token)) {
            opcode += modifier;
        }
        let operands = self.list(";", |parser| {
            let operand = parser.operand()?;
            Ok(if parser.eat("|") { Operand::Pair(Box::new([operand, parser.operand()?])) } else { operand })
        })?;
        let written = &self.text[self.tokens[first].start..self.tokens[self.position - 1].start];
        let text = written.split_whitespace().collect::<Vec<_>>().join(" ");
        Ok(Instruction { line, text, origin: self.origin.clone(), guard, opcode, operands })
    }

    fn operand(&mut self) -> Parsed<Operand> {
        let mut operand = self.nested(Self::term)?;
        while self.eat("+") || self.peek() == "-" {
            match (&mut operand, self.nested(Self::term)?) {
                (Operand::Name(_, sum) | Operand::Integer(sum), Operand::Integer(term)) => {
                    *sum = sum.wrapping_add(term);
                }
                _ => return self.fail("only an integer can be added to a name or an integer"),
            }
        }
        Ok(operand)
    }

    fn term(&mut self) -> Parsed<Operand> {
        Ok(if self.eat("[") {
            Operand::Address(self.list("]", Self::operand)?)
        } else if self.eat("{") {
            Operand::List(self.list("}", Self::operand)?)
        } else if self.eat("(") {
            Operand::List(self.list(")", Self::operand)?)
        } else if self.eat("!") {
            Operand::Not(self.name()?)
        } else if self.eat("-") {
            if !self.peek().starts_with(|first: char| first.is_ascii_digit()) {
                return Ok(Operand::Negative(
                    self.name().or_else(|_| self.expected("a number or a register"))?,
                ));
            }
            match self.require("a number", number)? {
                Operand::Integer(value) => Operand::Integer(value.wrapping_neg()),
                Operand::Single(bits) => Operand::Single(bits ^ (1 << 31)),
                Operand::Double(value) => Operand::Double(-value),
                other => other,
            }
        } else if self.peek().starts_with(|first: char| first.is_ascii_digit()) {
            self.require("a number", number)?
        } else {
            let mut name = self.name().or_else(|_| self.expected("an operand"))?;
            // A global variable's generic address is its address.
            if name == "generic" && self.eat("(") {
                name = self.name()?;
                self.expect(")")?;
            }
            if name == "WARP_SZ" { Operand::Integer(32) } else { Operand::Name(name, 0) }
        })
    }
}
