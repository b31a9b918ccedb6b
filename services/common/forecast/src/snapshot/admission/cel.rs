//! Evaluates a webhook's or a policy's CEL on a request that is only partly known.
//!
//! A dry run cannot tell whether a condition spares a pod while the webhook is up, because it passes either way. The
//! `cel` crate has no unknown values, but `&&` and `||` treat an error as one. So `request` and `object` stay undeclared,
//! and each field that is known gets a variable of its own.

use std::sync::{Arc, LazyLock, OnceLock};

use cel::common::ast::{CallExpr, Expr, LiteralValue, operators};
use cel::{Context, Env, IdedExpr, RuntimeOptions, Value};
use serde::Serialize;
use serde_json::json;

use super::Attempt;

const MAX_BYTES: usize = 4096;
const MAX_DEPTH: u16 = 24;
const MAX_ITERATIONS: u64 = 1000;
/// Roughly, in a syntax tree.
const BYTES_FOR_EACH_OF_THE_SOURCE: usize = 32;
/// The objects of which some fields may be known.
const PARTLY_KNOWN: [&str; 5] = [
    "request",
    "request.resource",
    "object.metadata",
    "oldObject.metadata",
    "namespaceObject.metadata",
];
const USER: &str = "request.userInfo.username";
/// By these an expression can tell a rehearsal from the real request.
const SIGNS_OF_THE_CALLER: [&str; 4] = ["userInfo", "authorizer", "dryRun", "request.options"];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Arc::new(env)
});

#[derive(Serialize)]
pub(super) struct Expression {
    source: String,
    /// The syntax tree, and the paths of the fields that it reads.
    #[serde(skip)]
    compiled: OnceLock<Option<(IdedExpr, Vec<String>)>>,
}

impl Expression {
    pub(super) fn new(source: &str) -> Self {
        Self {
            source: source.to_owned(),
            compiled: OnceLock::new(),
        }
    }

    pub(super) fn bytes_once_compiled(&self) -> usize {
        self.source.len().min(MAX_BYTES) * BYTES_FOR_EACH_OF_THE_SOURCE
    }

    pub(super) fn looks_at_caller(&self) -> bool {
        SIGNS_OF_THE_CALLER
            .iter()
            .any(|it| self.source.contains(it))
    }

    /// None if it is unknown, or would fail.
    pub(super) fn evaluate(&self, attempt: &Attempt) -> Option<bool> {
        let (tree, paths) = self.compiled.get_or_init(|| self.compile()).as_ref()?;
        let mut context = Context::with_env(ENV.clone());
        for path in paths {
            if let Some(holder) = holder_of(path, attempt) {
                context.add_variable(variable(path), holder).ok()?;
            }
        }
        match context.resolve(tree) {
            Ok(Value::Bool(truth)) => Some(truth),
            _ => None,
        }
    }

    fn compile(&self) -> Option<(IdedExpr, Vec<String>)> {
        let source = Some(&self.source).filter(|it| it.len() <= MAX_BYTES)?;
        let parser = ENV.parser().max_recursion_depth(MAX_DEPTH);
        let (mut tree, mut paths) = (parser.parse(source).ok()?, Vec::new());
        rewrite(&mut tree.expr, &mut paths);
        Some((tree, paths))
    }
}

/// As in CEL, one false part decides whatever the others are.
pub(super) fn all(parts: impl IntoIterator<Item = Option<bool>>) -> Option<bool> {
    let mut whole = Some(true);
    for part in parts {
        match part {
            Some(false) => return part,
            None => whole = None,
            Some(true) => {}
        }
    }
    whole
}

/// No source can spell this name.
fn variable(path: &str) -> String {
    format!("${path}")
}

/// An object that has only this field, or nothing if the field is known to be absent. None if that is unknown.
fn holder_of(path: &str, attempt: &Attempt) -> Option<serde_json::Value> {
    let (operation, group, resource, subresource) = attempt.request.parts();
    let object = match operation {
        "DELETE" => "oldObject.metadata.",
        _ => "object.metadata.",
    };
    let value = match (path, path.strip_prefix(object)) {
        ("request.operation", _) => json!(operation),
        ("request.resource.group", _) => return Some(json!({"group": group})),
        ("request.resource.resource", _) => json!(resource),
        ("request.subResource", _) => json!(subresource),
        ("request.dryRun", _) => json!(false),
        (USER, _) if !attempt.request.is_the_drains() => json!("system:"),
        ("request.namespace", _) | (_, Some("namespace")) => {
            json!(attempt.namespace.map_or("", |it| it.0))
        }
        ("request.name", _) | (_, Some("name")) => json!(attempt.name?),
        (_, Some("labels")) => json!(attempt.labels?),
        ("namespaceObject.metadata.name", _) => json!(attempt.namespace?.0),
        ("namespaceObject.metadata.labels", _) => json!(attempt.namespace?.1),
        _ => return None,
    };
    // Kubernetes leaves an empty field out.
    let is_absent = value == "" || value == json!({});
    let field = path.rsplit('.').next()?;
    Some(if is_absent {
        json!({})
    } else {
        json!({field: value})
    })
}

/// Makes each selection from a partly known object select from the variable for that field, and notes its path.
fn rewrite(expr: &mut Expr, paths: &mut Vec<String>) {
    let is_field = |path: &String| {
        let parent = path.rsplit_once('.').map_or("", |it| it.0);
        PARTLY_KNOWN.contains(&parent)
    };
    if let Some(path) = path_of(expr).filter(is_field) {
        return select_from_variable(expr, path, paths);
    }
    let parts: Vec<&mut IdedExpr> = match expr {
        // With `+`, a short expression can build a value of any size.
        Expr::Call(call) if call.func_name == operators::ADD => {
            return *expr = Expr::Ident(variable(""));
        }
        Expr::Call(call) if compares_user_with_people(call) => {
            return select_from_variable(&mut call.args[0].expr, USER.to_owned(), paths);
        }
        Expr::Call(call) => call
            .target
            .as_deref_mut()
            .into_iter()
            .chain(&mut call.args)
            .collect(),
        Expr::Select(select) => vec![&mut select.operand],
        Expr::List(list) => list.elements.iter_mut().collect(),
        // Its variable may hide one of ours.
        Expr::Comprehension(it)
            if !PARTLY_KNOWN
                .iter()
                .any(|path| path.split('.').next() == Some(&it.iter_var)) =>
        {
            vec![&mut it.iter_range, &mut it.loop_step]
        }
        _ => Vec::new(),
    };
    for part in parts {
        rewrite(&mut part.expr, paths);
    }
}

fn select_from_variable(selection: &mut Expr, path: String, paths: &mut Vec<String>) {
    let operand = match selection {
        Expr::Select(select) => Some(&mut *select.operand),
        Expr::Call(call) => call.args.first_mut(),
        _ => None,
    };
    if let Some(operand) = operand {
        operand.expr = Expr::Ident(variable(&path));
        paths.push(path);
    }
}

/// The path that `a.b`, `a.?b` or `has(a.b)` names.
fn path_of(expr: &Expr) -> Option<String> {
    let (operand, field) = match expr {
        Expr::Ident(name) => return Some(name.clone()),
        Expr::Select(select) => (&*select.operand, select.field.as_str()),
        Expr::Call(call) if call.func_name == operators::OPT_SELECT => {
            (call.args.first()?, text(call.args.get(1)?)?)
        }
        _ => return None,
    };
    // `a.?b.c` is optional as a whole, which `holder.c` would not be.
    let is_plain = matches!(operand.expr, Expr::Ident(_) | Expr::Select(_));
    Some(format!(
        "{}.{field}",
        path_of(&operand.expr).filter(|_| is_plain)?
    ))
}

/// All that is known of a controller, a scheduler or a kubelet is that its name begins with `system:`.
fn compares_user_with_people(call: &CallExpr) -> bool {
    let [user, other] = &call.args[..] else {
        return false;
    };
    let is_person = |name: &IdedExpr| text(name).is_some_and(|it| !it.starts_with("system:"));
    path_of(&user.expr).is_some_and(|it| it == USER)
        && match (call.func_name.as_str(), &other.expr) {
            (operators::EQUALS | operators::NOT_EQUALS, _) => is_person(other),
            (operators::IN, Expr::List(names)) => names.elements.iter().all(is_person),
            _ => false,
        }
}

fn text(literal: &IdedExpr) -> Option<&str> {
    match &literal.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use offramp_disruption::Labels;

    use super::*;
    use crate::Request;

    #[test]
    fn an_expression_is_true_false_or_unknown_and_never_guessed() {
        let labels = Labels::from([("app".into(), "web".into())]);
        let attempt = Attempt {
            request: Request::Creation,
            identity: None,
            namespace: Some(("shop", &labels)),
            name: None,
            labels: Some(&labels),
        };
        let (yes, no) = (Some(true), Some(false));
        let deep = format!("{}true{}", "(".repeat(1000), ")".repeat(1000));
        let cases = [
            ("request.namespace != 'shop'", no),
            (
                r#"!(object.metadata.namespace in ["kube-system", "shop",])"#,
                no,
            ),
            ("!request.namespace.startsWith('kube-')", yes),
            (
                "has(object.metadata.labels) && 'inject' in object.metadata.labels",
                no,
            ),
            (
                "object.metadata.labels['app'] == 'web' && !has(object.metadata.labels.skip)",
                yes,
            ),
            (
                "object.metadata.?labels[?'inject'].orValue('no') == 'yes'",
                no,
            ),
            ("namespaceObject.metadata.labels.app == 'web'", yes),
            (
                r#"!(request.resource.group == "coordination.k8s.io" && request.resource.resource == "leases")"#,
                yes,
            ),
            ("false && true || true", yes),
            (
                "object.spec.hostNetwork && request.operation == 'UPDATE'",
                no,
            ),
            (
                "object.spec.containers.exists(c, c.name == 'a') || true",
                yes,
            ),
            ("!('system:nodes' in request.userInfo.groups)", None),
            ("request.userInfo.username == 'alice'", no),
            ("request.userInfo.username != 'system:kube-scheduler'", None),
            ("has(object.metadata.annotations)", None),
            ("object.metadata.name.startsWith('web')", None),
            ("object.metadata.labels['inject'] == 'yes'", None),
            (
                "['a', 'sh'].exists(it, request.namespace.startsWith(it))",
                yes,
            ),
            (
                "[{'namespace': 'a'}].all(request, request.namespace == 'a')",
                yes,
            ),
            ("request.userInfo.username in ['alice', 'bob']", no),
            ("has(request.subResource)", no),
            ("object.?spec.hasValue()", None),
            ("'a' + 'b' == 'ab'", None),
            ("'é", None),
            ("", None),
            (&deep, None),
            (&format!("a{}", ".a".repeat(2000)), None),
            (&format!("{}a", "a?a:".repeat(1000)), None),
            (&format!("{}a", "a<".repeat(2000)), None),
            (&format!("{}a", "!".repeat(4000)), None),
            (&format!("{}a", "a||".repeat(1000)), None),
        ];
        for (expression, expected) in cases {
            assert_eq!(
                Expression::new(expression).evaluate(&attempt),
                expected,
                "{expression}"
            );
        }
    }
}
